"""Ranks as Ray's actors. Ray asks cloud metadata addresses, so it gets no network but loopback."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import on_ray
from support.checkpoints import checkpoint, random_prompts
from support.oracle import oracle

# Every process in there ends with the first.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
LOOPBACK_UP = (
    "import fcntl, socket, struct, subprocess, sys;"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1));"  # SIOCSIFFLAGS
    "sys.exit(subprocess.call(sys.argv[1:]))"
)


@pytest.mark.parametrize(
    ("cluster", "sizes", "devices"),
    [
        pytest.param(
            "new", {"tensor_parallel_size": 2}, ["3", "5", "6"], marks=pytest.mark.thorough
        ),
        pytest.param("new", {"tensor_parallel_size": 2}, [], marks=pytest.mark.thorough),
        pytest.param(
            "running",
            {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
            [],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_ranks_on_ray_match_transformers_and_end_together(cluster, sizes, devices):
    if not shutil.which("unshare") or subprocess.call([*ISOLATED, "true"]):
        pytest.skip("needs a network namespace")
    prompts, ranks = random_prompts(40, 5), 2 ** len(sizes)
    with tempfile.TemporaryDirectory() as home:  # Short enough for the sockets in it.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        variables = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}
        variables |= {"HOME": home, "RAY_TMPDIR": home, "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables["RAY_OVERRIDE_RESOURCES"] = json.dumps({"CPU": 2, "GPU": len(devices)})
        variables.pop("CUDA_VISIBLE_DEVICES", None)
        if devices:  # Ray then leaves each actor seeing them all.
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(devices)
            variables["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
        job = [
            sys.executable,
            "-P",
            on_ray.__file__,
            json.dumps([checkpoint(), prompts, sizes, cluster]),
        ]
        command = [*ISOLATED, sys.executable, "-c", LOOPBACK_UP, *job]
        result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    [report] = (json.loads(line) for line in result.stdout.splitlines() if line.startswith("{"))
    assert report["tokens"] == [oracle(checkpoint()).greedy(prompt, 6) for prompt in prompts]
    assert f"needs 8 devices, and Ray's cluster has {len(devices) or ranks}" in report["refusal"]
    assert report["devices"] == devices[1:]
    assert "has died" in report["death"]
    assert (report["ranks"], report["left"]) == (ranks, 0)
