import io
import json
import socket

import pytest

from support.servers import HELLO
from vllm.utils import FlexibleArgumentParser
from vllm_serve.commands import serve

SMALL = ["--vocab-size", 300, "--num-prompts", 6]


def test_chat_keeps_its_history_past_an_error(vllm, server, monkeypatch):
    lines = f"\ufeffhello\r\n\r\n{'long ' * 140_000}\nagain\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(lines, newline=""))
    flags = ["--url", f"{server.url}/v1", "--temperature", 0, "--max-tokens", 8]
    status, out, errors = vllm("chat", *flags, "--system-prompt", "be brief", "--stats")
    history = [{"role": "system", "content": "be brief"}, *HELLO]
    first = server.chat(history)["choices"][0]["message"]
    second = server.chat([*history, first, {"role": "user", "content": "again"}])["choices"][0]
    assert out == f"{first['content']}\n{second['message']['content']}\n"
    assert status == 1 and "maximum context length" in errors and errors.count("TTFT") == 2


def test_complete(vllm, server):
    result = vllm("complete", "--url", f"{server.url}/v1/", "-q", "hello", "--temperature", 0)
    assert result == (0, server.complete()["choices"][0]["text"] + "\n", "")


@pytest.mark.parametrize("command", ["chat --url", "bench serve --base-url"])
def test_no_server(vllm, command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        status, _, errors = vllm(*command.split(), f"http://127.0.0.1:{closed.getsockname()[1]}")
    assert status == 1 and "No answer from" in errors


@pytest.fixture
def bench(vllm, server, tmp_path):
    def run(*flags, status=0):
        path = tmp_path / "result.json"
        result = vllm("bench", "serve", "--base-url", server.url, "--output-json", path, *flags)
        assert result[0] == status and "Output token throughput (tok/s):" in result[1]
        return json.loads(path.read_text())

    return run


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_bench_serve_counts_what_the_server_counts(bench, server, backend):
    before = server.metric("prompt_tokens_total")
    flags = ["--random-input-len", 20, "--random-output-len", 5, "--num-warmups", 0]
    flags += ["--request-rate", 200, "--max-concurrency", 2, "--metric-percentiles", "50,99.9"]
    result = bench(*SMALL, *flags, "--backend", backend, "--goodput", "e2el:0")
    assert (result["completed"], result["total_output_tokens"]) == (6, 30)
    assert result["total_input_tokens"] == server.metric("prompt_tokens_total") - before
    assert 6 <= result["total_events"] <= 30 and result["request_goodput"] == 0
    assert 0 < result["p50_ttft_ms"] <= result["p99.9_ttft_ms"] <= result["p99.9_e2el_ms"]


def test_bench_serve_hits_the_cache_only_with_shared_prefixes(bench):
    for _ in range(2):
        result = bench("--workload", "cpu-batch", "--vocab-size", 300)
        assert (result["total_output_tokens"], result["total_cached_tokens"]) == (2048, 0)
    flags = [*SMALL, "--max-concurrency", 1, "--random-output-len", 1, "--random-input-len", 9]
    assert bench(*flags, "--random-prefix-len", 128)["total_cached_tokens"] == 5 * 128
    flags += ["--dataset-name", "prefix_repetition", "--prefix-repetition-num-prefixes", 2]
    assert bench(*flags, "--prefix-repetition-output-len", 1)["total_cached_tokens"] == 4 * 256


def test_bench_serve_reports_failures(bench):
    result = bench("--num-prompts", 2, "--num-warmups", 0, status=1)  # Ids past the vocabulary.
    assert result["failed"] == 2 and "400" in next(iter(result["errors"]))


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--port 70000", "--port"),
        ("--api-key=", "--api-key"),
        ("--allowed-origins 3", "--allowed-origins"),
        ("--lora-modules a=b", "--lora-modules"),
        ("--ssl-keyfile k.pem", "--ssl-certfile"),
        ("--ssl-certfile missing.pem", "--ssl-certfile"),
        ("--middleware no.such", "no.such"),
        ("--middleware json.loads", "async function"),
        ("--chat-template missing.jinja", "missing.jinja"),
        ("--tool-call-parser unknown", "hermes"),
        ("--tool-parser-plugin missing.py", "missing.py"),
    ],
)
def test_bad_flags_fail_before_the_model_loads(vllm, flags, phrase):
    status, _, errors = vllm("serve", "/absent", "--host", "127.0.0.1", "--port", 0, *flags.split())
    assert status == 1 and phrase in errors and "/absent" not in errors


def test_values_in_a_config_file_keep_their_meaning(tmp_path):
    text = "hf-overrides: {rope_theta: 1e6}\nserved-model-name: no\nport: 1\nseed:\nrevision: 1e6"
    (tmp_path / "c.yaml").write_text(text)
    parser = FlexibleArgumentParser()
    serve.add_arguments(parser)
    args = parser.parse_args(["--port", "8000", "--config", str(tmp_path / "c.yaml")])
    assert (args.hf_overrides, args.served_model_name) == ({"rope_theta": 1e6}, ["no"])
    assert (args.port, args.seed, args.revision) == (8000, 0, "1e6")


def test_a_port_in_use(vllm, server):
    port = server.url.rpartition(":")[2]
    status, _, errors = vllm("serve", "/absent", "--host", "127.0.0.1", "--port", port)
    assert status == 1 and f"Can't listen on 127.0.0.1:{port}" in errors


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("prot: 1", "'prot', which is no flag"),
        ("port: many", "--port"),
        ("port: [1, 2]", "a single value"),
        ("port: 1\nport: 2", "a second time"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "a second time"),
        ("enforce-eager: perhaps", "true or false"),
        ("- port", "flag: value"),
        ("port: [", "YAML"),
        ("port: !!bool a", "YAML"),
        ("hf-overrides: {!!binary YQ==: 1}", "what JSON can hold"),
    ],
)
def test_bad_config_files(vllm, tmp_path, text, phrase):
    (tmp_path / "c.yaml").write_text(text)
    flags = ["--host", "127.0.0.1", "--config", tmp_path / "c.yaml"]
    status, _, errors = vllm("serve", "/absent", *flags)
    assert status == 2 and phrase in errors
