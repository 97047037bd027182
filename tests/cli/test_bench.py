"""The offline benchmarks run the work that they report."""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.checkpoints import checkpoint
from vllm_tools.bench import workloads
from vllm_tools.bench.profile import own_times


@pytest.fixture
def bench(vllm, tmp_path):
    """Runs one on a bare shape, and returns its JSON."""
    shutil.copy(Path(checkpoint(), "config.json"), tmp_path)

    def run(command, *flags):
        model = "--model", tmp_path, "--load-format", "dummy", "--device", "cpu"
        status, _, err = vllm("bench", command, *model, "--output-json", tmp_path / "out", *flags)
        assert status == 0, err
        return json.loads((tmp_path / "out").read_text())

    return run


def test_reference_workloads_with_a_profile(bench, tmp_path):
    flags = "--runs", 2, "--top-p", 0.9, "--top-k", 50, "--profile", "--profile-steps", 3
    names = "--workload", "cpu-single", "cpu-prefill", "--profile-result-dir", tmp_path / "traces"
    report = bench("throughput", *names, *flags)
    single, prefill = report["workloads"].values()
    assert (single["output_tokens"], single["steps"], len(single["runs"])) == (128, 128, 2)
    assert single["rate"] == pytest.approx(128 / single["seconds"])
    assert prefill["rate"] == pytest.approx(512 / prefill["seconds"])
    assert prefill["cached_tokens"] == 0
    assert single["profile"]["steps"] == 3 and single["profile"]["kernels"]
    assert len(list((tmp_path / "traces").iterdir())) == 2
    assert 0 < report["seconds_to_ready"] < report["seconds_to_first_token"]


def test_arrivals_are_streamed_and_timed(bench, monkeypatch):
    half = [(len(x), n // 2) for x, n in workloads.reference("mixed").build(0)[:80]]
    assert [(len(x), n) for x, n in workloads.reference("arrivals").build(0)] == half
    monkeypatch.setitem(workloads.WORKLOADS, "arrivals", (4, (9, 9), (6, 6)))
    result = bench("latency", "--workload", "arrivals")["workloads"]["arrivals"]
    assert (result["requests"], result["output_tokens"]) == (4, 4 * 3)
    assert result["seconds"] > workloads.arrivals(4, 10, 1)[-1]
    for latency in result["first_token_ms"], result["gap_ms"]:
        assert 0 < latency["p50"] <= latency["p99"] < 1e3 * result["seconds"]
    even = bench("latency", "--workload", "arrivals", "--burstiness", "inf")
    assert even["workloads"]["arrivals"]["requests"] == 4
    assert workloads.arrivals(4, 10, math.inf) == pytest.approx([0, 0.1, 0.2, 0.3])


def test_a_seed_changes_tokens_but_not_lengths():
    first, second = map(workloads.reference("mixed").build, (0, 1))
    assert [(len(x), n) for x, n in first] == [(len(x), n) for x, n in second]
    assert len(first) == 256 and first[0][0] != second[0][0]


def test_latency(bench):
    report = bench("latency", "--output-len", 2, "--num-iters", 3, "--num-iters-warmup", 0)
    assert report["avg_latency"] == pytest.approx(sum(report["latencies"]) / 3)
    assert report["workloads"]["batch"]["output_tokens"] == 8 * 2


def test_throughput_with_a_shared_prefix(bench):
    sizes = "--num-prompts", 3, "--input-len", 5, "--output-len", 2, "--prefix-len", 64
    report = bench("throughput", *sizes)
    assert report["total_num_tokens"] == 3 * (64 + 5 + 2)
    assert report["workloads"]["random"]["cached_tokens"] == 2 * 64


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sharegpt_file(bench, tmp_path, encoding):
    turns = [{"value": "the quick brown fox jumps"}, {"value": "over the lazy dog"}]
    rows = [{"conversations": each} for each in (turns, turns[:1], [], turns)]
    (tmp_path / "chats.json").write_text(json.dumps(rows), encoding)
    source = "--dataset-path", tmp_path / "chats.json", "--tokenizer", checkpoint()
    assert bench("throughput", *source, "--num-prompts", 2)["num_requests"] == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workload", "mixed"], "max_model_len must be at least"),
        (["--runs", 0], "at least 1"),
        (["--top-p", 2], "top_p"),
        (["--dataset-path", "absent.json"], "absent.json"),
        (["--output-json", "."], "--output-json"),
    ],
)
def test_a_mistake_gets_a_message(vllm, flags, message):
    status, _, err = vllm("bench", "throughput", "--model", checkpoint(), "--device", "cpu", *flags)
    assert status and message in err


@pytest.mark.thorough
def test_the_structured_output_benchmark(request, tmp_path):
    script = request.config.rootpath / "benchmarks/structured_output.py"
    flags = "--device cpu --requests 8 --input-len 4 --output-len 24 --runs 1 --output-json out"
    command = [sys.executable, script, "--model", checkpoint(), *flags.split()]
    subprocess.run(command, cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "out").read_text())
    for way in report["generate"], report["step"]:
        assert way["none"]["rate"] == pytest.approx(8 * 24 / way["none"]["runs"][0])
        share = way["records"]["rate"] / way["none"]["rate"]
        assert way["records"]["cost"] == pytest.approx(1 - share)


def test_a_kernel_that_starts_early_is_not_charged_for_waiting():
    assert own_times([(0, 10), (2, 13), (11, 20), (25, 26)]) == [10, 3, 7, 1]
