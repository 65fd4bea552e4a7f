"""What the rounds of all areas share: their faults, their disks and their tally."""

import os
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.faults import layers
from bench.faults.disks import Disk
from tests.support import stock

SILENCE_SECONDS = 8  # the rounds' TLPOOL_SILENCE_SECONDS
TARGET_SECONDS = 120  # how long a fault waits for something to strike
# For what tlpool must do. It takes seconds on an idle machine, so only a hang can pass this.
PATIENCE_SECONDS = 480
JOB_SECONDS = 3600  # a job's deadline. No fault must be mended by waiting that out
ATTEMPTS = 3  # for a fault that finds nothing to strike

Kernel = tuple[str, int]  # a GPU type, and the argument of `kernels.add`


class Violation(Exception):
    """tlpool broke a promise."""


@dataclass(frozen=True)
class Kind:
    name: str
    inject: Callable[..., Any]
    weight: int  # how many of a campaign's 2,000 faults
    groups: tuple[str, ...] = ()  # a wave has room for only so many of each
    needs_mounts: bool = False


@dataclass
class Tally:
    landed: list[str] = field(default_factory=list)
    results: int = 0
    entries: int = 0
    excused: int = 0  # jobs that failed on a full cache disk, and said so
    violations: list[str] = field(default_factory=list)


def wait(condition: Callable[[], Any], seconds: float, pause: float = 0.05) -> Any:
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return value


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Violation(otherwise)


class Round:
    """It runs in a process of its own, whose environment it sets."""

    def __init__(self, folder: Path, seed: int, mounts: bool, faults: Iterable[Kind] = ()) -> None:
        self.folder, self.chance, self.tally = folder, random.Random(seed), Tally()
        self.cache = Disk(folder / "cache", 512, mounts)
        self.scratch = Disk(folder / "scratch", 512, mounts)
        self.disks = [self.cache, self.scratch]
        self.pending = list(faults)
        self._tries = Counter({kind: ATTEMPTS * count for kind, count in Counter(self.pending).items()})
        self._steps = 0
        os.environ.update(
            PYTHONPATH=os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(stock.ROOT)])),
            TMPDIR=str(self.scratch.folder),
            TLPOOL_SERVER_DIR=str(folder / "server"),
            TLPOOL_SILENCE_SECONDS=str(SILENCE_SECONDS),
        )

    def play(self) -> None:
        raise NotImplementedError

    def new_steps(self, count: int) -> list[int]:
        """For kernels that nothing has asked for."""
        self._steps += count
        return list(range(self._steps - count + 1, self._steps + 1))

    def take_wave(self, room: Mapping[str, int], fits: Callable[[Kind], bool] = lambda _: True) -> list[Kind]:
        """The next faults, as many as there is room for in their groups. They are to overlap."""
        wave, rest, left = [], [], dict(room)
        for kind in self.pending:
            is_taken = fits(kind) and all(left.get(group) for group in kind.groups)
            (wave if is_taken else rest).append(kind)
            left.update({group: left[group] - 1 for group in kind.groups if is_taken})
        self.pending = rest
        self.note(f"next: {', '.join(kind.name for kind in wave)}")
        return wave

    def count(self, kind: Kind, has_landed: object) -> None:
        self._tries[kind] -= 1
        if has_landed:
            self.tally.landed.append(kind.name)
            return
        self.note(f"missed: {kind.name}")
        if self._tries[kind] > self.pending.count(kind):
            self.pending.append(kind)

    def note(self, text: str) -> None:
        print(f"{time.strftime('%X')} {layers.cpu_seconds():6.1f} core-s  {text}", flush=True)
