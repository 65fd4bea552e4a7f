"""This process's descendants, each with its layer. No other process is ever signalled."""

import contextlib
import re
import signal
import time
from collections import defaultdict
from pathlib import Path

import psutil

from tlpool.process.tree import Descendants

CALLER, ACTOR, WORKER, RAY = "caller", "actor", "worker", "Ray's own"
WARM, MODULE, JOB = "warm parent", "module parent", "job child"
COMPILER, PASS, JOBS_COMPILER = "compiler", "compiler's child", "job's compiler"


_descendants = Descendants()


def census() -> dict[str, list[psutil.Process]]:
    """By ancestry, so that an unknown process below a worker counts among the compilers."""
    layer_of, layers = {}, defaultdict(list)
    for pid, seen in _descendants.scan().items():
        with contextlib.suppress(psutil.Error, OSError):
            if seen.resident:  # not a zombie
                layer_of[pid] = _layer(process := psutil.Process(pid), layer_of.get(seen.parent))
                layers[layer_of[pid]].append(process)
    return layers


def _layer(process: psutil.Process, above: str | None) -> str:
    command = " ".join(process.cmdline())
    if above in (COMPILER, PASS):
        return PASS
    if above in (WARM, MODULE, JOB, JOBS_COMPILER):
        if "tlpool.worker" not in command or above == JOBS_COMPILER:
            return JOBS_COMPILER
        return MODULE if _awaits_children(process) else JOB
    if above == WORKER:
        return WARM if "tlpool.worker.forked" in command else COMPILER
    for sign, layer in [
        ("tlpool.worker.main", WORKER),
        ("bench.faults.caller", CALLER),
        ("ray::NodeActor", ACTOR),
        ("ray::", RAY),
        ("/ray/", RAY),
    ]:
        if sign in command:
            return layer
    return RAY if above == RAY else "other"


def _awaits_children(process: psutil.Process) -> bool:
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())
    return bool(int(caught[1], 16) >> (signal.SIGCHLD - 1) & 1)


def freeze(process: psutil.Process) -> bool:
    """Whether it was seen to stop, which shows that the signal met a living process."""
    with contextlib.suppress(psutil.Error):
        process.suspend()
        for _ in range(200):
            if (status := process.status()) in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE):
                return status == psutil.STATUS_STOPPED
            time.sleep(0.005)
        process.resume()
    return False


def send(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):  # psutil refuses an id that has been reused
            process.send_signal(number)


def is_gone(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True
