"""`vllm serve --dry-run` and `--help=WORD`."""

import shlex

import pytest

from vllm import EngineArgs
from vllm.exceptions import VLLMValidationError

MODEL = "/no/such/model"


@pytest.fixture
def dry_run(vllm, monkeypatch):
    monkeypatch.setattr("vllm.config.resolve.choose_platform", None)  # No device is looked for.

    def run(flags):
        status, out, _ = vllm("serve", MODEL, "--dry-run", *shlex.split(flags))
        return status, out.splitlines()

    return run


@pytest.mark.parametrize(
    "flags",
    [
        "--device cuda -tp 64 --enable-expert-parallel --kv-cache-dtype fp8",
        "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3",
        "--trust-remote-code '--max-model-len auto' --limit-mm-per-prompt.video 0",
        "--language-model-only --spec-model owner/draft --spec-tokens 2",
        """--reasoning-config '{"reasoning_parser": "qwen3", "reasoning_end_str": "</think>"}'""",
    ],
)
def test_accepted(dry_run, flags):
    status, lines = dry_run(flags)
    assert status == 0 and len(lines) == 1 and "accepted" in lines[0]


def test_what_has_no_effect_is_listed(dry_run):
    status, lines = dry_run(
        "--mm-processor-cache-gb 0 --kernel-config.enable_flashinfer_autotune=False "
        "--api-server-count 2 --tool-call-parser-plugin nemotron_toolcall_parser_no_streaming.py"
    )
    flags = "mm-processor-cache-gb", "kernel-config", "api-server-count", "tool-parser-plugin"
    assert status == 0 and set(lines[:-1]) == {f"No effect: --{flag}" for flag in flags}


REFUSED = {
    "--api-kye s3cret": "--api-kye",
    "--block-size 3": "block_size",
    "--port 70000": "--port",
    "--cpu-offload-gb 4": "cpu_offload_gb",
    "--logits_processors a.b:C": "logits_processors",
    "--tool-call-parser nobodys": "tool parser 'nobodys'",
    "--reasoning-config.reasoning_end_str Enough": "reasoning_end_str",
    "--media-io-kwargs.image.rgba_background_color [0,0,0]": "media_io_kwargs.image",
    "--quantization nobodys": "quantization method 'nobodys'",
    "--load-format nobodys": "format 'nobodys'",
    "--attention-backend nobodys": "attention backend 'nobodys'",
    "--spec-method ngram": "num_speculative_tokens",
    "--chat-template absent.jinja": "absent.jinja",
    "--lora-modules a=b": "--enable-lora",
    "--middleware no.such": "--middleware",
    "--ssl-certfile absent.pem": "--ssl-certfile",
}


def test_all_refusals_are_listed_at_once(dry_run):
    status, lines = dry_run(" ".join(REFUSED))
    assert status == 1 and "s3cret" not in "".join(lines)
    assert sum(line.startswith("Refused: ") for line in lines) == len(REFUSED)
    for cause in REFUSED.values():
        assert any(line.startswith("Refused: ") and cause in line for line in lines), cause


def test_the_config_file_is_checked(dry_run, tmp_path):
    (path := tmp_path / "serve.yaml").write_text("reasoning_parser: nobodys\nswap-space: 4\n")
    status, lines = dry_run(f"--config {path}")
    assert status == 1 and lines[0] == "No effect: --swap-space" and "nobodys" in lines[1]
    path.write_text("api_kye: a\n")
    assert dry_run(f"--config {path}")[0] == 2


def test_a_real_start_refuses_the_same():
    with pytest.raises(VLLMValidationError, match="logits_processors"):
        EngineArgs(MODEL, logits_processors=["a.b:C"]).create_engine_config()


def test_a_value_that_looks_like_a_flag_stays_a_value(dry_run):
    status, lines = dry_run("--chat-template '--seed {{ 1 }}'")
    assert status == 0, lines


def test_help_for_a_word(vllm):
    status, out, _ = vllm("serve", "--help=LoRA_rank")
    assert status == 0 and "--max-lora-rank" in out and "--max-loras" not in out
    assert "--ssl-keyfile" in vllm("serve", "--help=tls")[1]
    assert {"--seed", "--port"} < set(vllm("serve", "--help=all")[1].split())
    assert vllm("serve", "--help=zebra")[:2] == (1, "No flag mentions 'zebra'.\n")
