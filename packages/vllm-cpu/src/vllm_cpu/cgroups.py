"""The limits that Linux's control groups, of either version, put on this process."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")

# In version 2 and in version 1: the limit's file, and the counts of what can't be reclaimed.
_MEMORY = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}
_QUOTAS = ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]


def memory_left(root: Path) -> Iterator[int]:
    """Bytes, under each limit."""
    for folder in _folders(root, "memory"):
        for name, held in _MEMORY.items():
            with suppress(OSError, ValueError):  # It has no such file, or its limit is "max".
                limit, counts = int((folder / name).read_text()), _memory_counts(folder)
                yield max(0, limit - sum(int(counts.get(key, 0)) for key in held))


def cpu_quotas(root: Path) -> Iterator[float]:
    """CPUs' worth of time, under each limit."""
    for folder in _folders(root, "cpu"):
        for names in _QUOTAS:
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                if quota > 0:
                    yield quota / period


def _memory_counts(folder: Path) -> dict[str, str]:
    try:
        return dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    except OSError:  # Some sandboxes show only the limit.
        return {}


def _folders(root: Path, controller: str) -> set[Path]:
    """Where this process's group and those above it may be, since each one's limit holds.

    A container often sees its own group at the top, and then the rest don't exist.
    """
    folders = {root, root / controller}
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                top, group = root / controller if controllers else root, PurePosixPath(path[1:])
                folders.update(top / each for each in (group, *group.parents))
    return folders
