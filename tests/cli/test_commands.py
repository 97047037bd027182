"""`vllm generate`, `vllm plugins` and `vllm collect-env`."""

import io
import subprocess
import sys

import pytest

from support.checkpoints import checkpoint, save_checkpoint
from support.engines import SMOL, complete, greedy, start
from vllm import __version__
from vllm.plugins.commands import COMMANDS

HELLO = {"role": "user", "content": "héllo"}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.mark.thorough
def test_a_real_model_answers_without_the_servers_or_the_grammars_packages():
    absent = ["fastapi", "uvicorn", "zmq", "msgspec", "llguidance", "lmformatenforcer"]
    program = f"import sys, runpy; sys.modules.update(dict.fromkeys({absent})); "
    program += "runpy.run_module('vllm', run_name='__main__')"
    words = "generate", SMOL, "What is the capital of France?"
    answer = subprocess.check_output([sys.executable, "-c", program, *words], text=True)
    assert answer == "The capital of France is Paris.\n"


@pytest.mark.parametrize(
    ("flags", "prompt"),
    [([], [HELLO]), (["--system-prompt", "Be brief."], [SYSTEM, HELLO]), (["--raw"], "héllo")],
)
def test_generate_prints_what_the_library_gives(vllm, monkeypatch, flags, prompt):
    with start() as llm:
        if isinstance(prompt, str):
            expected = complete(llm, prompt, greedy(9)).text
        else:
            expected = llm.chat(prompt, greedy(9))[0].outputs[0].text
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("héllo".encode("utf-8-sig"))))
    for source in "héllo", "-":
        words = checkpoint(), source, "--max-tokens", 9, "--device", "cpu", *flags
        status, out, err = vllm("generate", *words)
        assert (status, out) == (0, expected + "\n") and "Cut off" in err


def test_a_character_that_the_terminal_lacks_is_replaced(vllm, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(screen := io.BytesIO(), "ascii"))
    assert vllm("generate", checkpoint(), "a", "--temperature", 9, "--max-tokens", 40)[0] == 0
    assert b"??" in screen.getvalue()


def test_input_that_is_not_text_is_refused(vllm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("é".encode("utf-16")), "utf-8"))
    status, _, err = vllm("generate", checkpoint(), "-")
    assert status == 1 and "UTF-8" in err


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--temperature", "nan"], 1, "temperature must be"),
        (["--max-model-len", "4"], 1, "maximum context length"),
        (["--max-model-len", "much"], 2, "expected an integer"),
        (["--hf-overrides", "{"], 2, "expected JSON"),
        (["--hf-overrides.hidden_act", "wiggle"], 1, "wiggle"),
        (["--chat-template", "absent.jinja"], 1, "absent.jinja"),
        (["--device", "abacus"], 1, "abacus"),
        (["-tp", "3"], 1, "tensor_parallel_size"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(vllm, flags, status, message):
    result = vllm("generate", checkpoint(), "hello", *flags)
    assert result[:2] == (status, "") and message in result[2]


def test_a_broken_checkpoint_fails_the_command(vllm, tmp_path):
    save_checkpoint(tmp_path, shards=2)
    (shard := sorted(tmp_path.glob("*.safetensors"))[0]).unlink()
    status, _, err = vllm("generate", tmp_path, "hello")
    assert status == 1 and shard.name in err


def test_help_and_version(vllm):
    assert vllm("-v")[:2] == (0, f"{__version__}\n")
    names = [name.replace(".", " ") for name in COMMANDS.names()]
    assert len(names) == 13 and all(name in vllm()[1] for name in names)
    assert vllm("bench")[0] == vllm("genrate")[0] == 2
    for name in names:
        status, out, _ = vllm(*name.split(), "--help")
        assert status == 0 and f"vllm {name}" in out


def test_plugins(vllm):
    status, out, _ = vllm("plugins", checkpoint(), "--device", "cpu")
    rows = [line.split() for line in out.splitlines()]
    assert status == 0 and ["LlamaForCausalLM", "vllm-models", "ok"] in rows
    assert "broken" not in out and "  Attention: " in out


def test_collect_env_hides_secrets(vllm, monkeypatch):
    secrets = {"HF_TOKEN": "sesame", "VLLM_API_KEY": "sesame", "HF_PROXY": "ftp://me:sesame@x"}
    for name, value in {**secrets, "VLLM_MAX_STOP_STRINGS": "12"}.items():
        monkeypatch.setenv(name, value)
    status, out, _ = vllm("collect-env")
    assert status == 0 and "sesame" not in out
    assert all(x in out for x in ("HF_TOKEN: (hidden)", "STRINGS: 12", "torch: ", "platform cpu"))
