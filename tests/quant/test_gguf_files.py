"""Finding a GGUF model: in several parts, and by its tag, in a folder or on the hub."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import pytest
from huggingface_hub.utils import _http

from support.hub import Hub
from support.quantized import engine, logprobs
from vllm.api import CheckpointError
from vllm.config.hub import ModelFiles
from vllm.config.single_file import SingleFile

WHOLE = Path(__file__).with_name("gguf") / "qwen3-Q4_0.gguf"
PARTS = [f"Q4_0/tiny-Q4_0-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
OTHERS = (
    "tiny-Q4_K_M.gguf tiny-UD-Q4_K_M.gguf tiny-UD-Q4_K_XL.gguf tiny-Q6_K.gguf tiny-Q6_K_L.gguf "
    "tiny-IQ2_M.gguf tiny.f16.gguf tiny-BF16.gguf mmproj-F16.gguf mmproj-tiny-Q8_0.gguf "
    "a-Q5_0.gguf b-Q5_0.gguf Q3_K.gguf README-Q8_0.md"
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """WHOLE in three parts, of which the first has no tensor, and empty files of other types."""
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    (root := tmp_path / "published").joinpath("Q4_0").mkdir(parents=True)
    reader = gguf.GGUFReader(WHOLE)
    split = {"split_max_tensors": -(-len(reader.tensors) // 2), "small_first_shard": True}
    writer = gguf.GGUFWriter(root / "Q4_0/tiny-Q4_0.gguf", "qwen3", **split)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    for name in OTHERS.split():
        (root / name).touch()
    return root


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """Every request of the hub's client goes to it, and is retried with no wait."""

    def redirect(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=hub.port)

    def client():
        made = _http.default_client_factory()
        made.event_hooks["request"].append(redirect)
        return made

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    with Hub(folder) as hub:
        huggingface_hub.set_client_factory(client)
        yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def find(name):
    return SingleFile.find(ModelFiles(str(name))).path


@pytest.mark.thorough
def test_parts_are_the_whole_model(folder, hub, tmp_path, monkeypatch):
    def answer(model):
        with engine(model, skip_tokenizer_init=False) as llm:
            return logprobs(llm, llm.get_tokenizer().encode("The quick fox"))

    expected = answer(WHOLE)
    for model in folder / PARTS[1], "owner/name:Q4_0":
        assert answer(model).equal(expected)
    downloaded = {file.name for file in (tmp_path / "hub").glob("*/snapshots/**/*.gguf")}
    assert downloaded == {Path(part).name for part in PARTS}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert answer("owner/name:q4_0").equal(expected)


@pytest.mark.thorough
def test_a_missing_part_is_named(folder, hub):
    (folder / PARTS[1]).unlink()
    for name in folder / PARTS[0], f"{folder}:Q4_0", "owner/name:Q4_0", f"owner/name/{PARTS[2]}":
        with pytest.raises(CheckpointError, match=r"lacks .*00002-of-00003.gguf, .* part 2 of 3"):
            find(name)


@pytest.mark.thorough
def test_a_hub_that_refuses_says_so(hub):
    hub.token = "secret"
    with pytest.raises(CheckpointError, match=r"'owner/name' is not a folder here.*HF_TOKEN"):
        find("owner/name:Q4_0")


def test_parts_under_the_wrong_names_are_refused(folder):
    with pytest.raises(CheckpointError, match=r"one\.gguf says that it is part 1 of 3"):
        engine(shutil.copy(folder / PARTS[0], folder / "one.gguf"))
    shutil.copy(folder / PARTS[1], folder / PARTS[2])
    with pytest.raises(CheckpointError, match=r"00003-of-00003\.gguf says that it is part 2 of 3"):
        engine(folder / PARTS[0])


@pytest.mark.parametrize(
    ("tag", "file"),
    [
        ("Q4_K_M", "tiny-Q4_K_M.gguf"),
        ("UD-Q4_K_M", "tiny-UD-Q4_K_M.gguf"),
        ("q4_k_xl", "tiny-UD-Q4_K_XL.gguf"),
        ("Q6_K", "tiny-Q6_K.gguf"),
        ("F16", "tiny.f16.gguf"),
        ("Q3_K", "Q3_K.gguf"),
        ("Q4_0", PARTS[0]),
    ],
)
def test_a_tag_picks_its_file(folder, tag, file):
    assert find(f"{folder}:{tag}") == folder / file


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("Q8_0", r"no file with the tag 'Q8_0'.*tiny-Q4_K_M\.gguf"),
        ("Q2_M", "no file"),
        ("Q4_K", "no file"),
        ("Q5_0", r"several files .*: a-Q5_0\.gguf, b-Q5_0\.gguf\."),
    ],
)
def test_a_tag_with_no_one_file_lists_the_choices(folder, tag, message):
    with pytest.raises(CheckpointError, match=message):
        find(f"{folder}:{tag}")
