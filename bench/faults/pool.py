"""A round of the pool or of a cluster: a sweep under waves of faults, and then a rerun in peace."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.faults import checks
from bench.faults.round import TARGET_SECONDS, Kind, Round
from bench.faults.run import Run, Submitted, is_excused, wrong_results
from tests.support import loopback

CORES = 2
WINDOW = 4  # jobs in flight while a fault looks for work to strike
LOSS, STORAGE, RESTART = "loses work", "of the cache", "restarts TileLang"
# A job may rightly end as crashed if it is lost four times, and a pool if four starts in a row fail.
# Two spells of the cache's faults are shorter than its retries.
_ROOM = {LOSS: 3, STORAGE: 2, RESTART: 1}


class PoolRound(Round):
    address: str | None = None
    run: Run
    spell_ends = 0.0  # of the last fault of the cache

    def play(self) -> None:
        self._prepare()
        self._sweep()

    def working(self, condition: Callable[[], Any], gpu: str | None = None) -> Any:
        """Waits for the condition, and keeps the pool busy only until then."""
        deadline = time.monotonic() + TARGET_SECONDS
        while not (value := condition()) and time.monotonic() < deadline and self.run.process.poll() is None:
            self.feed(gpu)
            time.sleep(0.05)
        return value

    def feed(self, gpu: str | None = None) -> None:
        in_flight = self.run.in_flight()
        if gpu and all(self.run.jobs[number].gpu != gpu for number in in_flight):
            self._submit(gpu, tuple(self.new_steps(1)))
        for _ in range(0 if gpu else WINDOW - len(in_flight)):
            self._submit(*self._next_job())

    def _prepare(self) -> None:
        self._asked: list[tuple[str, tuple[int, ...]]] = []
        self._wave: list[str] = []
        if not self.scratch.real:
            os.environ["PYTHONPATH"] += f"{os.pathsep}{Path(__file__).with_name('site')}"
            os.environ["FAULTS_SCRATCH"] = str(self.scratch.folder)
            os.environ["FAULTS_FULL_FLAG"] = str(self.scratch.filler)

    def _sweep(self) -> None:
        unfinished: list[Submitted] = []
        while self.pending:
            before = self._start(CORES)
            while self.pending and not self.run.killed:
                self._play_wave(unfinished)
                unfinished = [self.run.jobs[number] for number in sorted(self.run.in_flight())]
            self._end(before)
        self.note("the rerun")
        before = self._start(1 if self.address else CORES)  # one node is spared its import
        for gpu, steps in dict.fromkeys(self._asked):
            self.run.submit(Submitted(gpu, steps))
        self._end(before)
        cache = self.cache.folder
        kernels = {(gpu, step): True for gpu, steps in self._asked for step in steps}
        self.tally.violations += checks.no_file_is_left(cache, self.scratch.folder)
        self.tally.violations += checks.stock_tilelang_loads({cache: kernels})
        self.tally.entries = len(checks.visible(cache))

    def _play_wave(self, unfinished: list[Submitted]) -> None:
        """Each fault comes as soon as the last has struck, while tlpool still recovers from that."""
        wave: list[Kind] = self.take_wave(_ROOM)
        self._wave = [kind.name for kind in wave]
        for job in unfinished:
            self._submit(job.gpu, job.steps)
        outcomes = []
        while wave and not self.run.killed:
            outcomes.append((wave[0], wave.pop(0).inject(self)))
        self.pending[:0] = wave
        if not self.run.killed:
            if any(RESTART in kind.groups for kind, _ in outcomes):
                self._submit("H100", tuple(self.new_steps(1)))  # the pool must be able to build again
            self.run.require(lambda: not self.run.in_flight(), f"a job got no result under {self._wave}")
        for kind, outcome in outcomes:
            self.count(kind, outcome() if callable(outcome) else outcome)

    def _submit(self, gpu: str, steps: tuple[int, ...]) -> None:
        self._asked.append((gpu, steps))
        self.run.submit(Submitted(gpu, steps, self._wave))

    def _next_job(self) -> tuple[str, tuple[int, ...]]:
        """Some jobs have two kernels, some share one, and some have none and fail."""
        match len(self._asked) % 32:
            case 3:
                return "cpu", tuple(self.new_steps(1))
            case 7 | 23:
                return "H100", ()
            case 5 | 13 | 21 | 29:
                return "H100", tuple(self.new_steps(2))
            case 2 | 6 | 11 | 18 | 22 | 27:
                return self._asked[-1]  # likely in flight
            case 9 | 12 | 14 | 16 | 25 | 28 | 30:
                return self._asked[-WINDOW]  # likely just published
        return "H100", tuple(self.new_steps(1))

    def _start(self, cores: int) -> checks.Visible:
        cache = self.cache.folder
        self.run = Run(self.folder / "events", cache=str(cache), address=self.address, cores=cores)
        return checks.visible(cache)

    def _end(self, before: checks.Visible) -> None:
        run, cache = self.run, self.cache.folder
        run.end()
        self.tally.violations += checks.no_process_is_left()
        self.tally.violations += wrong_results(
            run.jobs, run.results, run.killed, before, checks.visible(cache)
        )
        self.tally.violations += checks.cache_is_whole(cache, before)
        self.tally.results += len(run.results)
        self.tally.excused += sum(is_excused(result, run.jobs[result["job"]]) for result in run.results)


class ClusterRound(PoolRound):
    def play(self) -> None:
        self._prepare()
        with loopback.cluster() as self._cluster:
            self._cluster.add(cores=0)
            self.nodes = [self._cluster.add() for _ in range(CORES)]
            self.address = self._cluster.address
            self._sweep()

    def replace(self, node: loopback.Node) -> None:
        self._cluster.remove(node)
        self.nodes[self.nodes.index(node)] = self._cluster.add()
