"""Limits, in control groups' folders as containers and systemd lay them out."""

import pytest
import torch

from vllm_cpu import memory, threads
from vllm_cpu.threads import thread_count

GIB, MIB = 2**30, 2**20
V1 = {
    "memory.limit_in_bytes": GIB,
    "memory.stat": f"rss 5\ncache {GIB // 2}\ntotal_rss {90 * MIB}\ntotal_shmem {10 * MIB}\n",
}
V2 = {"memory.max": GIB, "memory.stat": f"anon {90 * MIB}\nfile {GIB // 2}\nshmem {10 * MIB}\n"}
V1_QUOTA = {"cpu.cfs_quota_us": 250_000, "cpu.cfs_period_us": 100_000}
V1_NO_QUOTA = V1_QUOTA | {"cpu.cfs_quota_us": -1}
V1_NO_LIMIT = V1 | {"memory.limit_in_bytes": 2**63 - 4096}
V2_QUOTA = {"cpu.max": "250000 100000"}
V2_NONE = V2 | {"memory.max": "max", "cpu.max": "max 100000"}
IN_V1 = "5:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n1:name=systemd:/other\n0::/\n"


@pytest.mark.parametrize(
    ("membership", "folders"),
    [
        (IN_V1, {"memory": V1, "cpu": V1_QUOTA}),
        (IN_V1, {"memory": V1_NO_LIMIT, "memory/pod/box": V1, "cpu/pod/box": V1_QUOTA}),
        (IN_V1, {"memory/pod": V1, "cpu/pod": V1_QUOTA, "cpu/pod/box": V1_NO_QUOTA}),
        ("0::/\n", {"": V2 | V2_QUOTA}),
        ("0::/a.slice/b:c.service\n", {"a.slice": V2 | V2_QUOTA, "a.slice/b:c.service": V2_NONE}),
    ],
)
def test_the_tightest_limit_holds(membership, folders, tmp_path, monkeypatch):
    others = {"other": {"memory.max": 1}, "memory/other": {"memory.limit_in_bytes": 1}}
    for folder, files in (folders | others).items():
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / folder / name).write_text(f"{value}".rstrip() + "\n")
    (tmp_path / "self").write_text(membership)
    monkeypatch.setattr("vllm_cpu.cgroups.MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(threads, "allowed_cpus", lambda: set(range(64)))
    assert memory.available_bytes() == GIB - 100 * MIB
    assert thread_count(tmp_path) == 3
