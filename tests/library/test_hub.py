"""A hub that fails, or that refuses, never changes what a model is."""

import re
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub.utils import _http
from safetensors.torch import load_file

from support.checkpoints import copy_checkpoint, edit_json
from support.engines import complete, greedy, start
from support.hub import Hub
from support.mistral_files import save_mistral
from vllm import EngineArgs, __version__
from vllm.exceptions import CheckpointError

NAME, ENDS = "owner/model", [7, 9]
TOOL_USE = "additional_chat_templates/tool_use.jinja"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every request of the hub's client goes to it, and is retried with no wait."""
    copy_checkpoint(folder := tmp_path / "published")
    edit_json(folder / "generation_config.json", eos_token_id=ENDS)
    (folder / TOOL_USE).parent.mkdir()
    (folder / TOOL_USE).write_text("tools")

    def redirect(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=hub.port)

    def client():
        made = _http.default_client_factory()
        made.event_hooks["request"].append(redirect)
        return made

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
    with Hub(folder) as hub:
        huggingface_hub.set_client_factory(client)
        yield hub
    huggingface_hub.set_client_factory(_http.default_client_factory)


def check_whole():
    with start(NAME) as llm:
        assert llm.model_config.eos_token_ids >= set(ENDS)
        assert llm.get_tokenizer().chat_template["tool_use"] == "tools"
        return complete(llm, "hello", greedy(3)).token_ids


def download(hub, without=None):
    """As a tool does that takes a model's files, and asks for none that it lacks."""
    for name in hub.names():
        if name != without:
            huggingface_hub.hf_hub_download(NAME, name)


@pytest.mark.parametrize("listing", [True, False])
@pytest.mark.parametrize(
    "file", ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
)
def test_a_file_that_the_hub_fails_to_give_is_not_absent(hub, file, listing):
    download(hub, without=file)
    hub.failures = {file: 503} | ({} if listing else {"/api/": 503})
    with pytest.raises(CheckpointError, match=f"hub failed to give the {file}.*503"):
        start(NAME)


@pytest.mark.parametrize(("file", "status"), [(TOOL_USE, 500), ("generation_config.json", 429)])
def test_other_failures(hub, file, status):
    hub.failures = {file: status}
    with pytest.raises(CheckpointError, match=f"hub failed to give the {file}.*{status}"):
        start(NAME)


def test_a_model_that_has_run_outlasts_the_hub(hub):
    tokens = check_whole()
    hub.failures = {"/": 503}
    assert check_whole() == tokens


@pytest.mark.parametrize("shut", ["/resolve/", "/"])
def test_a_gated_model_that_is_wholly_cached_starts(hub, shut):
    download(hub)
    hub.failures = {shut: 401}
    assert len(check_whole()) == 3


def test_a_gated_model_that_is_partly_cached_is_refused(hub):
    download(hub, without="generation_config.json")
    hub.failures = {"/resolve/": 401}
    with pytest.raises(CheckpointError, match=r"gated.*generation_config\.json"):
        start(NAME)


@pytest.mark.thorough
def test_with_no_network_only_a_downloaded_model_starts(hub, monkeypatch):
    download(hub, without="model.safetensors")
    port, hub.port = hub.port, hub.closed_port
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        EngineArgs(NAME).create_model_config()
    with monkeypatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert EngineArgs(NAME).create_model_config().eos_token_ids >= set(ENDS)
    hub.port = port
    download(hub)
    hub.port = hub.closed_port
    assert len(check_whole()) == 3


def test_weights_under_another_name_are_found_on_the_hub(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "gptq_model-4bit-128g.safetensors")
    assert len(check_whole()) == 3


@pytest.mark.parametrize("way", ["both formats", "named", "only Mistral's"])
def test_one_format_is_downloaded(hub, way, tmp_path, monkeypatch):
    usual = {"config.json", "model.safetensors", "tokenizer.json"}
    mistrals = {"params.json", "consolidated.safetensors", "tekken.json"}
    params = {"dim": 64, "n_layers": 2, "hidden_dim": 160, "vocab_size": 384, "norm_eps": 1e-6}
    params |= {"n_heads": 4, "n_kv_heads": 2, "head_dim": 16}
    save_mistral(hub.folder, load_file(hub.folder / "model.safetensors"), params)
    for name in (*usual, "tokenizer_config.json") if way == "only Mistral's" else ():
        (hub.folder / name).unlink()
    flags = ("config_format", "load_format", "tokenizer_mode") if way == "named" else ()

    def run():
        with start(NAME, max_model_len=64, **dict.fromkeys(flags, "mistral")) as llm:
            return complete(llm, "hello", greedy(3)).token_ids

    tokens = run()
    cached = {path.name for path in tmp_path.glob("cache/*/snapshots/*/*")}
    assert cached & (usual | mistrals) == (usual if way == "both formats" else mistrals)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert run() == tokens


def test_the_log_shows_downloads_and_what_was_started(hub, monkeypatch, caplog):
    monkeypatch.setattr("vllm.config.hub_client._LOG_SECONDS", 0)
    with caplog.at_level("INFO", "vllm"):
        start(NAME, max_model_len=100, num_gpu_blocks_override=70, block_size=16).close()
    assert re.search(r"Downloading .*model.safetensors: ([\d.]+k)B of \1B", caplog.text)
    assert (
        f"vLLM {__version__} runs LlamaForCausalLM in float32 on cpu, with a context of 100 "
        "tokens. The cache holds 1,120 tokens of KV."
    ) in caplog.text
