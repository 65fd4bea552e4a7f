"""Finding a tree of processes, and the one way to end it."""

import contextlib
import mmap
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from tlpool.process import system

# Names a worker's scratch folder in all that it starts: a daemon has neither its session nor its ancestry.
MARK = "TLPOOL_WORKER"
OF_A_PROGRAM = "-program"  # ends the mark of a rehearsal's processes, which run no job


class Seen(NamedTuple):
    parent: int
    session: int
    stopped: bool
    resident: int


def is_in_a_worker() -> bool:
    return not os.environ.get(MARK, OF_A_PROGRAM).endswith(OF_A_PROGRAM)


def end(find: Callable[[], Collection[int]], grace: float = 0) -> None:
    """Kill the processes that `find` names and the groups that they lead, until it names no new one.

    With `grace`, they first get SIGTERM and that many seconds.
    """
    deadline, killed = time.monotonic() + grace, set[int]()
    for pid in find() if grace else ():
        system.kill(pid, signal.SIGTERM)
    while time.monotonic() < deadline and find():
        time.sleep(0.05)
    while fresh := [pid for pid in find() if pid not in killed]:
        killed.update(fresh)
        for pid in fresh:
            system.kill(-pid)
            system.kill(pid)


def remains(scratch: Path, session: int | None = None) -> list[int]:
    """Every other process with a worker's session or mark, and their descendants."""
    below, roots = _by_parent(psutil.pids()), []
    for pid, seen in (child for children in below.values() for child in children.items()):
        with contextlib.suppress(OSError, psutil.Error):
            if seen.session == session or psutil.Process(pid).environ().get(MARK) == scratch.name:
                roots.append(pid)
    return [*roots, *_under(roots, below)]


class Descendants:
    """This process's. Cheap enough to ask often: a process that is somebody else's is read only once."""

    def __init__(self) -> None:
        self._foreign: set[int] = set()

    def scan(self) -> dict[int, Seen]:
        """Parents come before their children."""
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._foreign &= pids
        below = _by_parent(pids - self._foreign)
        self._foreign.update(_under([0, *(self._foreign & below.keys())], below))
        return _under([os.getpid()], below)


def _by_parent(pids: Iterable[int]) -> dict[int, dict[int, Seen]]:
    below: dict[int, dict[int, Seen]] = defaultdict(dict)
    for pid in set(pids) - {os.getpid()}:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", 0) as stat:
            fields = stat.read().rpartition(b")")[2].split()
            seen = Seen(int(fields[1]), int(fields[3]), fields[0] == b"T", int(fields[21]) * mmap.PAGESIZE)
            below[seen.parent][pid] = seen
    return below


def _under(roots: Iterable[int], below: dict[int, dict[int, Seen]]) -> dict[int, Seen]:
    found: dict[int, Seen] = {}
    pending = list(roots)
    while pending:
        children = below.pop(pending.pop(), {})
        found.update(children)
        pending += children
    return found
