"""One round: a sweep under faults, run again whenever its caller was killed, and then once in peace.

It is a process of its own that adopts orphans, so whatever tlpool leaves behind is its descendant.
"""

import contextlib
import json
import os
import random
import signal
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from bench.faults import checks, kinds, layers
from bench.faults.disks import Disk
from bench.faults.run import Run, Violation
from tests.support import loopback, stock
from tlpool.process import system

CORES = 2
ATTEMPTS = 3  # for a fault that finds nothing to strike


@dataclass
class Tally:
    landed: list[str] = field(default_factory=list)
    results: int = 0
    entries: int = 0
    excused: Counter[str] = field(default_factory=Counter)
    violations: list[str] = field(default_factory=list)


class Round:
    def __init__(self, folder: Path, seed: int, mounts: bool) -> None:
        self.chance = random.Random(seed)
        self.cache = Disk(folder / "cache", 256, mounts)
        self.scratch = Disk(folder / "scratch", 512, mounts)
        self.tally = Tally()
        self.nodes: list[loopback.Node] = []
        self.run: Run
        self._folder = folder
        self._cluster: loopback.Loopback | None = None
        self._jobs = 0
        path = [
            stock.ROOT,
            os.environ.get("PYTHONPATH"),
            None if mounts else Path(__file__).with_name("site"),
        ]
        self._settings = {
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
            "TMPDIR": str(self.scratch.folder),
            "TLPOOL_SILENCE_SECONDS": str(kinds.SILENCE_SECONDS),
            "FAULTS_SCRATCH": str(self.scratch.folder),
            "FAULTS_FULL_FLAG": str(self.scratch.filler),
        }

    def use(self, cluster: loopback.Loopback) -> None:
        self._cluster = cluster
        cluster.add(cores=0)
        self.nodes = [cluster.add(env=self._settings) for _ in range(CORES)]

    def replace(self, node: loopback.Node) -> None:
        self._cluster.remove(node)
        self.nodes[self.nodes.index(node)] = self._cluster.add(env=self._settings)

    def play(self, faults: list[str]) -> None:
        pending = [(name, ATTEMPTS) for name in faults]
        while pending:
            self._sweep(pending, CORES)
        self._sweep([], 1 if self._cluster else CORES)  # one node is spared its import
        self.tally.violations += checks.no_file_is_left(self.cache.folder, self.scratch.folder)
        self.tally.violations += checks.stock_tilelang_loads_all(self.cache.folder, self._jobs)
        self.tally.entries = len(checks.visible(self.cache.folder))

    def _sweep(self, pending: list[tuple[str, int]], cores: int) -> None:
        cache = self.cache.folder
        before = checks.visible(cache)
        run = self.run = Run(
            self._folder / "journal",
            {**os.environ, **self._settings},
            cache=str(cache),
            address=self._cluster and self._cluster.address,
            cores=cores,
            at_least=self._jobs,
        )
        if pending:
            run.require(lambda: run.read().submitted, "the pool did not open")
        while pending and not run.killed:
            name, attempts = pending.pop(0)
            time.sleep(self.chance.uniform(0, 0.5))
            run.faults.append(name)
            print(f"{time.strftime('%X')} after {len(run.read().results)} results: {name}", flush=True)
            if kinds.KINDS[name].inject(self):
                self.tally.landed.append(name)
            elif attempts > 1:
                pending.append((name, attempts - 1))
        run.end()
        self.tally.violations += checks.no_process_is_left()
        after = checks.visible(cache)
        self.tally.violations += [
            *checks.results(run, before, after),
            *checks.cache_is_whole(cache, before, after),
        ]
        self.tally.results += len(run.results)
        self.tally.excused.update(filter(None, (checks.excuse(result, run) for result in run.results)))
        self._jobs = max(self._jobs, run.submitted)


def main(folder: str, seed: int, mounts: bool, ray: bool, faults: list[str]) -> None:
    system.adopt_orphans()
    round = Round(Path(folder), seed, mounts)
    try:
        with contextlib.ExitStack() as stack:
            if ray:
                round.use(stack.enter_context(loopback.cluster()))
            round.play(faults)
    except Violation as violation:
        round.tally.violations.append(f"{violation}, after: {', '.join(round.run.faults)}")
    finally:
        layers.send(psutil.Process().children(recursive=True), signal.SIGKILL)
    Path(folder, "tally.json").write_text(json.dumps({**asdict(round.tally), "excused": round.tally.excused}))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
