"""`vllm-tensorize`, and loading what it or the tensorizer package wrote."""

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import checkpoint, copy_checkpoint, edit_json
from support.engines import greedy, start
from support.oracle import oracle
from support.quantized import SAVED, copy_saved, engine, error, expected, logprobs
from vllm.api import CheckpointError
from vllm_quant.tensorizer import main

tensorizer = pytest.importorskip("tensorizer")


@pytest.fixture
def tensorize(monkeypatch):
    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["vllm-tensorize", *map(str, arguments)])
        main()

    return run


@pytest.mark.parametrize("name", ["awq", "compressed-fp8-dynamic"])
def test_the_commands_folder_loads(name, tensorize, tmp_path):
    tensorize(SAVED / name, tmp_path / "out")
    assert not list(tmp_path.glob("out/*.safetensors"))
    prompt, logits = expected(name)
    with engine(tmp_path / "out", load_format="tensorizer") as llm:
        assert error(logprobs(llm, prompt), logits) < 0.005


def test_autogptqs_name_for_the_weights_and_named_templates(tensorize, tmp_path):
    source = copy_saved("gptq-4", tmp_path / "in")
    (source / "model.safetensors").rename(source / "gptq_model-4bit-128g.safetensors")
    (source / (template := "additional_chat_templates/tool_use.jinja")).parent.mkdir()
    (source / template).write_text("tools")
    tensorize(source, tmp_path / "out")
    assert (tmp_path / "out" / template).read_text() == "tools"
    prompt, logits = expected("gptq-4")
    for folder, load_format in (source, "auto"), (tmp_path / "out", "tensorizer"):
        with engine(folder, load_format=load_format) as llm:
            assert error(logprobs(llm, prompt), logits) < 0.005


def test_a_head_that_differs_overrules_a_tied_config(tensorize, tmp_path):
    folder = copy_checkpoint(tmp_path / "tied")
    edit_json(f"{folder}/config.json", tie_word_embeddings=True)
    tensorize(folder, tmp_path / "out")
    with start(tmp_path / "out", load_format="tensorizer") as llm:
        oracle(checkpoint()).check(llm.generate([[5, 6, 7]], greedy(2, logprobs=1))[0])


def test_the_librarys_file_loads_from_elsewhere(tmp_path):
    writer = tensorizer.TensorSerializer(file := tmp_path / "weights.tensors")
    writer.write_state_dict(tensors := load_file(f"{checkpoint()}/model.safetensors"))
    writer.close()
    extra = {"tensorizer_uri": str(file)}
    settings = {"load_format": "tensorizer", "model_loader_extra_config": extra}
    with engine(checkpoint(), **settings) as ours, engine(checkpoint()) as plain:
        assert torch.equal(logprobs(ours, [5, 6, 7]), logprobs(plain, [5, 6, 7]))

    data, head = file.read_bytes(), tensors["lm_head.weight"][0].numpy().tobytes()
    for damaged in data[: len(data) // 2], data.replace(head, head[::-1]):
        file.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="cut short or damaged"):
            engine(checkpoint(), **settings)


def test_mistakes_are_named(tensorize, tmp_path):
    with pytest.raises(CheckpointError, match="vllm-tensorize"):
        engine(checkpoint(), load_format="tensorizer")
    with pytest.raises(SystemExit, match="exists"):
        tensorize(checkpoint(), tmp_path)
    with pytest.raises(SystemExit, match="nowhere"):
        tensorize(tmp_path / "nowhere", tmp_path / "out")
    assert not list(tmp_path.iterdir())
