"""Watching a worker's descendants from outside, for those that take too much memory or are frozen.

Memory is sampled: an rlimit counts one process's address space, of which torch alone maps gigabytes,
and a cgroup needs rights that few users have.
"""

import contextlib
import time
from collections import defaultdict
from typing import NamedTuple

import psutil

from tlpool.process import capacity, limits, system, tree

_GIB = 1 << 30
_RESERVE = 0.06  # of a node's memory. Ray starts to kill at 0.05


class KillReason(NamedTuple):
    """Why a tree of processes was killed."""

    own_fault: bool
    reason: str


class Watchdog:
    def __init__(self) -> None:
        self.descendants = tree.Descendants()
        self._limit = limits.job_memory()
        self._kill_reasons: dict[int, KillReason | None] = {}  # by the process at the top of a tree
        self._stopped: dict[int, float] = {}
        self._looked_at = time.monotonic()

    def guard(self, pid: int) -> None:
        """Limit this process with its descendants, but for those that are guarded themselves."""
        self._kill_reasons[pid] = None
        system.prefer_for_oom_kill(pid)

    def kill_reason(self, pid: int) -> KillReason | None:
        return self._kill_reasons.get(pid)

    def release(self, pid: int) -> None:
        self._kill_reasons.pop(pid, None)

    def look(self) -> None:
        seen = self.descendants.scan()
        tops: dict[int, int] = {}
        trees: dict[int, list[int]] = defaultdict(list)
        for pid, process in seen.items():
            tops[pid] = pid if pid in self._kill_reasons else tops.get(process.parent, pid)
            trees[tops[pid]].append(pid)
        for pid in self._frozen(seen):
            self._kill(trees[tops[pid]], KillReason(False, "was frozen by a signal"))
        # The resident size counts what a fork shares with its parent, so it is only an upper bound.
        least = min(self._limit, capacity.MEMORY_PER_CORE)
        self._weigh(
            [pids for pids in trees.values() if sum(seen[pid].resident for pid in pids) > least], seen
        )

    def _frozen(self, seen: dict[int, tree.Seen]) -> list[int]:
        now = time.monotonic()
        # No more than a second: this process may have been stopped with them, as Slurm suspends a job.
        passed, self._looked_at = min(now - self._looked_at, 1), now
        self._stopped = {pid: self._stopped.get(pid, 0) + passed for pid in seen if seen[pid].stopped}
        return [pid for pid, seconds in self._stopped.items() if seconds > limits.silence_seconds() / 2]

    def _weigh(self, trees: list[list[int]], seen: dict[int, tree.Seen]) -> None:
        trees = [pids for pids in trees if pids[0] in self._kill_reasons]
        if not trees:
            return
        total, available = capacity.memory()
        # Pressure is judged again only when the last victim's memory has come back.
        pressed = available < total * _RESERVE and not any(self._kill_reasons[pids[0]] for pids in trees)
        bound = min(self._limit, max(available, capacity.MEMORY_PER_CORE)) if pressed else self._limit
        large = [pids for pids in trees if sum(seen[pid].resident for pid in pids) > bound]
        for size, pids in sorted(((sum(map(_share, pids)), pids) for pids in large), reverse=True):
            if size > self._limit:
                self._kill(
                    pids, KillReason(True, f"passed a job's memory limit of {self._limit / _GIB:.3g} GiB")
                )
            elif size > bound and pressed:
                self._kill(
                    pids, KillReason(False, f"held {size / _GIB:.3g} GiB as its node ran out of memory")
                )
            pressed = False

    def _kill(self, pids: list[int], kill_reason: KillReason) -> None:
        if pids[0] in self._kill_reasons:
            self._kill_reasons[pids[0]] = self._kill_reasons[pids[0]] or kill_reason
        tree.end(lambda: pids)


def _share(pid: int) -> int:
    """A page that several processes map is divided among them."""
    with contextlib.suppress(psutil.Error):
        memory = psutil.Process(pid).memory_full_info()
        return int(memory.pss + memory.swap)
    return 0
