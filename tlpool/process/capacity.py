"""This machine's memory, and how many compiles it can run at once."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

BASE_MEMORY = 1 << 30
MEMORY_PER_CORE = 1 << 30
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


class Memory(NamedTuple):
    total: int
    available: int


def default_cores(cgroups: Path = _CGROUPS, own: Path = _OWN_GROUPS) -> int:
    """The least that affinity, the cgroup's quota and free memory allow. A pod sees the host's cores."""
    cores = [len(os.sched_getaffinity(0)), cores_for_memory(cgroups, own)]
    for folder in _groups(cgroups, own):
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            quota, period = _numbers(folder, "cpu.max") or _numbers(
                folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"
            )
            if quota > 0:
                cores.append(math.ceil(quota / period))
    return min(cores)


def cores_for_memory(cgroups: Path = _CGROUPS, own: Path = _OWN_GROUPS) -> int:
    return max(1, (memory(cgroups, own).available - BASE_MEMORY) // MEMORY_PER_CORE)


def memory(cgroups: Path = _CGROUPS, own: Path = _OWN_GROUPS) -> Memory:
    host = psutil.virtual_memory()
    total, available = host.total, host.available
    for folder in _groups(cgroups, own):
        with contextlib.suppress(OSError, ValueError, KeyError):
            (limit,) = _numbers(folder, "memory.max") or _numbers(folder, "memory.limit_in_bytes")
            # Not the group's whole usage, which counts file pages that the kernel can drop.
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            available = min(available, limit - int(stat.get("anon") or stat["total_rss"]))
            total = min(total, limit)
    return Memory(total, available)


def _groups(cgroups: Path, own: Path) -> Iterator[Path]:
    """This process's cgroups and their ancestors, of either version."""
    for line in own.read_text().splitlines() if own.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        yield from (cgroups / controllers / folder for folder in (group, *group.parents))


def _numbers(folder: Path, *files: str) -> list[int]:
    paths = [folder / name for name in files]
    return [int(word) for path in paths if path.exists() for word in path.read_text().split()]
