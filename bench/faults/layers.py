"""This process's descendants, each with its layer. No other process is ever signalled."""

import contextlib
import os
import random
import re
import signal
import time
from collections import defaultdict
from pathlib import Path

import psutil

from tlpool.process.tree import Descendants, Seen

ACTOR, WORKER, RAY = "actor", "worker", "Ray's own"
WARM, MODULE, JOB = "warm parent", "module parent", "job child"
COMPILER, PASS, JOBS_COMPILER = "compiler", "compiler's child", "job's compiler"


_descendants = Descendants()


def census() -> dict[str, list[psutil.Process]]:
    """By ancestry, so that an unknown process below a worker counts among the compilers."""
    return _census(_descendants.scan())


def catch(layer: str, chance: random.Random) -> psutil.Process | None:
    """Stops a process of the layer that is at work: it, or a process below it, is computing."""
    scanned = _descendants.scan()
    found, working = _census(scanned), set()
    for each in (JOB, JOBS_COMPILER, MODULE, WARM, COMPILER, PASS):
        for process in found[each]:
            with contextlib.suppress(psutil.Error):
                pid = process.pid if process.status() == psutil.STATUS_RUNNING else None
                while pid in scanned:
                    working.add(pid)
                    pid = scanned[pid].parent
    victims = [each for each in found[layer] if each.pid in working and not scanned[each.pid].stopped]
    victim = chance.choice(sorted(victims, key=lambda each: each.pid)) if victims else None
    return victim if victim and freeze(victim) else None


def cpu_seconds() -> float:
    """Of this process and all below it. A child whose parent ignores SIGCHLD, as Ray's do, may be missed."""
    total = 0.0
    for pid in (os.getpid(), *_descendants.scan()):
        with contextlib.suppress(psutil.Error):
            total += sum(psutil.Process(pid).cpu_times()[:4])
    return total


def _census(scanned: dict[int, Seen]) -> dict[str, list[psutil.Process]]:
    layer_of, layers = {}, defaultdict(list)
    for pid, seen in scanned.items():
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
        for _ in range(1000):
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
