"""Each command in the manual runs on tiny models, unless it is listed here with the reason."""

import importlib
import json
import os
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from support.manual import ROOT, blocks, command_lines, shrunk
from support.plugins import site
from support.servers import COMPLETIONS, ENVIRONMENT, Server, wait_for
from vllm.cli.main import command_words
from vllm.config.parser import FlexibleArgumentParser
from vllm.plugins.commands import COMMANDS

NOT_RUN = {
    "They install, or deploy": ("pip ", "uv ", "docker ", "kubectl ", "sky "),
    "They are tests themselves": ("--group dev pytest", "pytest ", "FUZZ_SCALE", ".ci/"),
    "tests/clients has the like": ("lm_eval ",),
    "tests/parallel has the like, with no network": ("ray ", "vllm serve MODEL -tp"),
    "tests/fleet and tests/clients have the like": (
        "vllm serve MODEL --kv-",
        "VLLM_NIXL",
        "vllm-r",
    ),
    "They need a GPU": ("vllm bench tune", "vllm serve MODEL --attention-backend", "PYTORCH_NO_"),
    "It needs llama.cpp": ("benchmarks/cpu_vs_llama_cpp.py",),
    "They take minutes": tuple(f"python benchmarks/{x}.py" for x in ("soak", "limits", "growth")),
}
ADDED = {  # To a command that holds the key.
    "AWQ": "--skip-tokenizer-init",  # Its stand-in has no tokenizer.
    "-tp 8": "-tp 4",  # Any machine has that many ranks.
    "vllm generate": "--max-tokens 8",
    "--workload single mixed prefill": "--workload single cpu-batch cpu-prefill",
    "benchmarks/lora.py": "--workload cpu-batch",
    "benchmarks/speculation.py": "--tokens 16 --runs 1 --context 64",
    "benchmarks/shard.py": "--batches 1 --prompt 64 --context 64 --cache-gib 1",
}
LINES = [x for x in command_lines() if not x.startswith(sum(NOT_RUN.values(), ()))]
SERVERS = [x for x in LINES if x.startswith("vllm serve")]
OTHERS = [x for x in LINES if not x.startswith(("vllm serve", "vllm bench serve"))]


def words(line):
    added = " ".join(flags for key, flags in ADDED.items() if key in line)
    program, *rest = shlex.split(f"{shrunk(line)} {added}")
    return [Path(sys.executable).with_name(program), *rest]


def run(line, *more):
    command = [*words(line), *more]
    if line.startswith("python "):
        command[1] = ROOT / command[1]
    result = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    return result.stdout + result.stderr


def starting(prefix):
    return next(line for line in LINES if line.startswith(prefix))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    Path("requests.jsonl").write_text(blocks("commands", "json")[0])


def test_each_of_our_commands_has_flags_that_exist():
    for line in (x for x in command_lines() if x.startswith("vllm ")):
        words = shlex.split(line)[1:]
        name = command_words(words)
        parser = FlexibleArgumentParser()
        importlib.import_module(COMMANDS.load(".".join(name)).module).add_arguments(parser)
        assert not parser.parse_known_args(words[len(name) :])[1], line


@pytest.mark.slow
@pytest.mark.parametrize("line", OTHERS)
def test_a_command(line):
    assert run(line).strip()
    if line.startswith("vllm run-batch"):
        assert json.loads(Path("results.jsonl").read_text())["response"]["status_code"] == 200


@pytest.mark.slow
@pytest.mark.parametrize("line", SERVERS)
def test_a_server(line, tmp_path):
    if "tensorizer" in line:
        run(starting("vllm-tensorize"))
    if "--device compiled" in line:
        example = ROOT / "examples/compiler"
        groups = tomllib.loads((example / "pyproject.toml").read_text())["project"]["entry-points"]
        points = {group: "{} = {}".format(*x.popitem()) for group, x in groups.items()}
        with site(tmp_path) as install:
            install("example", "", points)
    paths = os.pathsep.join(map(str, [tmp_path, ROOT / "examples/compiler/src"]))
    with Server(*words(line)[2:], env={"PYTHONPATH": paths}) as server:
        server.ready().http.headers["Authorization"] = "Bearer secret"
        for card in server.get("/v1/models").json()["data"]:
            reply = server.complete([5, 6], model=card["id"], max_tokens=3, ignore_eos=True)
            assert reply["usage"]["completion_tokens"] == 3


@pytest.mark.slow
def test_a_server_with_the_config_file_the_plugin_and_the_clients(tmp_path, capsys):
    Path("config.yaml").write_text(shrunk(blocks("serving", "yaml")[0]))
    with site(tmp_path) as install:
        install("shown", blocks("plugins", "python")[3], {"vllm.plugins.v1.hooks": "shown = shown"})
    variables = {"PYTHONPATH": str(tmp_path), "PYTHONUNBUFFERED": "1"}
    wide = "--load-format", "dummy", "--hf-overrides.vocab_size", 2**14  # For random prompts.
    with Server("--config", "config.yaml", *wide, env=variables) as server:
        assert server.ready().json("/continue?text=hello")["model"] == "small"
        wait_for(lambda: any(map(str.isdigit, server.log.splitlines())))  # From the sink.
        run(starting("vllm bench serve"), "--base-url", server.url, "--num-prompts", "4")
        assert json.loads(Path("r.json").read_text())["completed"] == 4
        assert server.post(COMPLETIONS, {"prompt": [5] * 4097}).status_code == 400
    flags = "--override-generation-config.max_new_tokens", 8
    with Server(*words(starting("vllm serve HuggingFaceTB/SmolLM2-360M"))[2:], *flags) as server:
        code, names = shrunk(blocks("serving", "python")[0]), {}
        assert code.count("http://localhost:8000") == 1
        exec(code.replace("http://localhost:8000", server.ready().url), names)
        names["client"].close()
        assert names["reply"].choices[0].message.content in capsys.readouterr().out
