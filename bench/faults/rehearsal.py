"""A round of rehearsals: each wave is one `tlpool warm -g H100 -- COMMAND`, and the last is in peace."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from bench.faults import checks, layers
from bench.faults.round import (
    JOB_SECONDS,
    PATIENCE_SECONDS,
    SILENCE_SECONDS,
    TARGET_SECONDS,
    Kernel,
    Kind,
    Round,
    require,
    wait,
)
from tests.support import commands
from tlpool.process import session

_PROGRAM = Path(__file__).with_name("rehearsed.py")
_PYTEST = ("-m", "pytest", "-q", "-c", os.devnull, "-p", "no:cacheprovider", "--noconftest")
# tlpool must make up for a MENDED fault, and must name the part that another CUTS short. One that is a
# wave's LAST may leave any part undone.
MENDED, CUTS, LAST, TESTS, CHILDREN = "mended", "cuts a part", "last", "needs pytest", "needs children"
_PER_WAVE = 25
_STOPPED_EARLY = 3
_RECORD_BYTES = 1200  # fewer than any kernel's record has


class Part(NamedTuple):
    number: int
    process: psutil.Process


class Rehearsal:
    """One run of the command, as seen from outside."""

    def __init__(self, round: Round, cache: Path, parts: list[list[int]], is_pytest: bool) -> None:
        self.round, self.chance, self.cache, self.parts = round, round.chance, cache, parts
        self.folder = round.folder / cache.name
        self.folder.mkdir()
        (self.folder / "parts").write_text(json.dumps(parts))
        self.cut: list[Part] = []
        self.statuses = {0}  # with which it may exit
        self.is_ended = False  # by a fault that may leave any part undone
        self._is_pytest, self._begun = is_pytest, set[int]()
        flags = ["-g", "H100", "--workers=2", f"--timeout={JOB_SECONDS}", "--report=report.json"]
        command = [sys.executable, *_PYTEST * is_pytest, _PROGRAM]
        self.caller = subprocess.Popen(
            [*commands.TLPOOL, "warm", *flags, f"--cache-dir={cache}", "--", *command],
            cwd=self.folder,
            env=os.environ | {"FAULTS_PARTS": str(self.folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            start_new_session=True,  # if its group were orphaned while it is frozen, it would get SIGHUP
        )

    def until(self, condition: Callable[[], Any], otherwise: str) -> Any:
        wait(lambda: condition() or self.caller.poll() is not None, PATIENCE_SECONDS, pause=0.02)
        require(value := condition(), f"{otherwise} (the caller's status is {self.caller.poll()})")
        return value

    def next_part(self) -> Part:
        """One that waits to be let go."""

        def waiting() -> list[tuple[int, int]]:
            names = (file.name.split(".by.") for file in self.folder.glob("*.by.*"))
            return sorted((int(number), int(pid)) for number, pid in names if int(number) not in self._begun)

        number, pid = self.until(waiting, "the rehearsal does not go on")[0]
        self._begun.add(number)
        return Part(number, psutil.Process(pid))

    def go(self, part: Part) -> None:
        (self.folder / f"{part.number}.go").touch()

    def let_all_go(self) -> None:
        for number in range(len(self.parts)):
            (self.folder / f"{number}.go").touch()

    def is_done(self, number: int) -> bool:
        return (self.folder / f"{number}.done").exists()

    def run_first_part(self) -> None:
        self._begun.add(0)
        (self.folder / "0.go").touch()
        self.until(partial(self.is_done, 0), "the first part does not end")

    def caught_part(self) -> Part | None:
        """Stopped after it was let go, and before it had all its kernels."""
        self.go(part := self.next_part())
        time.sleep(self.chance.uniform(0, 0.1))
        if layers.freeze(part.process) and not self.is_done(part.number):
            return part
        return layers.send([part.process], signal.SIGCONT)

    def is_built(self) -> bool:
        """The kernels of the parts that are done. A part that was cut short may have added some."""
        steps = {step for number in self._begun if self.is_done(number) for step in self.parts[number]}
        return len(checks.visible(self.cache)) >= len(steps)

    def end(self) -> dict[Kernel, bool]:
        """Returns each kernel of the program, and whether the rehearsal has promised it."""
        if not self.is_ended:
            self.let_all_go()
        wait(lambda: self.caller.poll() is not None, PATIENCE_SECONDS)
        status, tally = self.caller.poll(), self.round.tally
        require(status in self.statuses, f"a rehearsal exited with {status}, and not {self.statuses}")
        tally.violations += checks.no_process_is_left()
        tally.violations += checks.cache_is_whole(self.cache, {})
        stopped, self.results = set(range(len(self.parts))), []
        if (file := self.folder / "report.json").exists():
            self.results = (report := json.loads(file.read_text()))["results"]
            tally.results += len(self.results)
            tally.violations += checks.no_result_is_false(report, self.cache, may_fail=status in (1, 130))
            if status == 0 or not self.is_ended:
                stopped = self._stopped(report)
        promised = {
            step for number, steps in enumerate(self.parts) if number not in stopped for step in steps
        }
        return {("H100", step): step in promised for steps in self.parts for step in steps}

    def _stopped(self, report: dict) -> set[int]:
        """It must name each part that was cut short, and no other."""
        named = {name for stop in report["rehearsals"][0]["stopped"] for name in stop["parts"]}
        endings = [f"[{each.number}]" if self._is_pytest else f" {each.process.pid}" for each in self.cut]
        is_exact = len(named) == len(endings) and all(any(n.endswith(e) for n in named) for e in endings)
        require(is_exact, f"the parts {endings} were cut short, and the report names {named}")
        return {each.number for each in self.cut}


class RehearsalRound(Round):
    def play(self) -> None:
        caches, parts = {}, []
        while self.pending:
            rehearsal, outcomes = self._play_wave(len(caches))
            caches[rehearsal.cache] = rehearsal.end()
            for kind, outcome in outcomes:
                self.count(kind, outcome() if callable(outcome) else outcome)
            parts += rehearsal.parts
        self.note("the rerun")
        whole = self.cache.folder / "rerun"
        for cache in caches:
            shutil.copytree(cache, whole, dirs_exist_ok=True)
        before = checks.visible(whole)
        rerun = Rehearsal(self, whole, [list(dict.fromkeys(step for its in parts for step in its))], False)
        caches[whole] = rerun.end()
        built = sum(each["status"] == "built" for each in rerun.results)
        require(built == len(caches[whole]) - len(before), "the rerun did not build just the missing kernels")
        self.tally.violations += checks.cache_is_whole(whole, before)
        shutil.rmtree(self.scratch.folder / f"pytest-of-{psutil.Process().username()}", ignore_errors=True)
        self.tally.violations += checks.no_file_is_left(whole, self.scratch.folder)
        self.tally.violations += checks.stock_tilelang_loads(caches)
        self.tally.entries = len(checks.visible(whole))

    def _play_wave(self, number: int) -> tuple[Rehearsal, list[tuple[Kind, Any]]]:
        """Faults that cut parts short have waves of their own, where they can hide no other's loss."""
        groups = {group for kind in self.pending for group in kind.groups}
        if CUTS in groups:
            is_pytest = TESTS in groups
            room = {CUTS: _PER_WAVE, TESTS if is_pytest else CHILDREN: _PER_WAVE}
        else:
            is_pytest = self.chance.random() < 0.5
            room = {MENDED: _PER_WAVE} if MENDED in groups else {LAST: 1}
        wave = self.take_wave(room)
        steps = self.new_steps(len(wave) + 3)
        parts = [
            [step, *steps[at - 1 : at] * (at % 3 == 2)] for at, step in enumerate(steps)
        ]  # some share one
        if LAST in room:  # so that a part's records cannot fit into the recording's last block
            parts = [parts[0], *(self.new_steps(3) for _ in range(2))]
        rehearsal = Rehearsal(self, self.cache.folder / f"wave-{number}", parts, is_pytest)
        rehearsal.run_first_part()  # so that the recording has begun, and the pool is past its imports
        rehearsal.until(rehearsal.is_built, "the first kernel was not built")
        return rehearsal, [(kind, kind.inject(rehearsal)) for kind in wave]


def _kill_part(it: Rehearsal) -> bool:
    if part := it.caught_part():
        part.process.kill()
        it.cut.append(part)
        it.statuses = {_STOPPED_EARLY}
    return bool(part)


def _tear_record(it: Rehearsal) -> bool:
    """A limit on its files' size lets part of its next record through, and then the kernel kills it."""
    part = it.next_part()
    recording = Path(session.decode(part.process.environ()[session.VARIABLE])[-1].output)
    limit = recording.stat().st_size + it.chance.randrange(1, _RECORD_BYTES)
    part.process.rlimit(psutil.RLIMIT_CORE, (0, 0))
    part.process.rlimit(psutil.RLIMIT_FSIZE, (limit, limit))
    it.go(part)
    it.until(lambda: layers.is_gone(part.process) or it.is_done(part.number), "a part does not end")
    require(not it.is_done(part.number), "a part has passed its limit, so _RECORD_BYTES is too large")
    it.cut.append(part)
    it.statuses = {_STOPPED_EARLY}
    return recording.stat().st_size == limit


def _pause(whom: str, it: Rehearsal) -> bool:
    if not (part := it.caught_part()):
        return False
    victim = {
        "part": part.process,
        "program": part.process.parent(),
        "caller": psutil.Process(it.caller.pid),
    }[whom]
    has_landed = layers.freeze(victim)
    layers.send([part.process] * (whom != "part"), signal.SIGCONT)
    time.sleep(SILENCE_SECONDS + 1 if whom == "caller" else it.chance.uniform(0.2, 2))
    victim.resume()
    return has_landed


def _strike(layer: str, kill: bool, it: Rehearsal) -> bool:
    it.until(it.is_built, "a kernel was not built")  # or one job could be lost four times
    it.go(part := it.next_part())
    caught: list[psutil.Process] = []

    def is_over() -> bool:
        is_waited_for = it.is_done(part.number) and not it.is_built()
        caught.extend(filter(None, [is_waited_for and layers.catch(layer, it.chance)]))
        return bool(caught) or (it.is_done(part.number) and it.is_built())

    wait(is_over, TARGET_SECONDS, pause=0.02)
    has_landed = bool(caught) and not it.is_built()
    layers.send(caught * (kill and has_landed), signal.SIGKILL)
    layers.send(caught * (not has_landed), signal.SIGCONT)
    it.until(lambda: not has_landed or layers.is_gone(caught[0]), f"the frozen {layer} was never ended")
    return has_landed


def _end(whom: str, number: int, statuses: set[int], it: Rehearsal) -> bool:
    """The parts that wait are never let go, so they stay unless tlpool ends them."""
    if not (part := it.caught_part()):
        return False
    layers.send([psutil.Process(it.caller.pid) if whom == "caller" else part.process.parent()], number)
    layers.send([part.process], signal.SIGCONT)
    it.is_ended, it.statuses = True, statuses
    return True


def _fill_scratch(it: Rehearsal) -> Callable[[], bool]:
    """The recording is on that disk, and so is the journal in which the program says what went wrong."""
    part = it.next_part()
    journal = Path(session.decode(part.process.environ()[session.VARIABLE])[-1].journal)
    with journal.open("ab") as file:  # as a longer run would have, so that its last block has little room
        file.write(b"\n" * ((-file.tell() - it.chance.choice([0, 0, 20, 300])) % 4096))
    (hold := it.folder / f"{part.number}.hold").touch()  # so that there is room again when the part ends
    with it.round.scratch.full(slack=it.chance.choice([0, 0, 4096])):
        it.go(part)
        it.until(lambda: it.is_done(part.number) or layers.is_gone(part.process), "a part does not end")
    hold.unlink()
    it.let_all_go()
    it.is_ended, it.statuses = True, {0, _STOPPED_EARLY}
    return lambda: it.caller.returncode or any("disk was full" in each["log"] for each in it.results)


def _fill_cache(it: Rehearsal) -> Callable[[], bool]:
    with it.round.cache.full(slack=it.chance.randrange(20_000)):
        it.let_all_go()
        wait(lambda: it.caller.poll() is not None, PATIENCE_SECONDS)
    it.is_ended, it.statuses = True, {1}
    return lambda: any("No space left" in (each["error"] or "") for each in it.results)


KINDS = [
    Kind("kill a pytest worker", _kill_part, 35, (CUTS, TESTS)),
    Kind("kill a pytest worker in mid-record", _tear_record, 30, (CUTS, TESTS)),
    Kind("kill a child process", _kill_part, 35, (CUTS, CHILDREN)),
    Kind("kill a child process in mid-record", _tear_record, 30, (CUTS, CHILDREN)),
    Kind("pause a worker or child of the program", partial(_pause, "part"), 29, (MENDED,)),
    Kind("pause the program", partial(_pause, "program"), 12, (MENDED,)),
    Kind("freeze the caller", partial(_pause, "caller"), 6, (MENDED,)),
    Kind("kill the job child", partial(_strike, layers.JOB, True), 24, (MENDED,)),
    Kind("freeze the job child", partial(_strike, layers.JOB, False), 8, (MENDED,)),
    Kind("kill the compiler", partial(_strike, layers.COMPILER, True), 6, (MENDED,)),
    Kind("kill the warm parent", partial(_strike, layers.WARM, True), 3, (MENDED,)),
    Kind("kill the worker", partial(_strike, layers.WORKER, True), 3, (MENDED,)),
    Kind("kill the program", partial(_end, "program", signal.SIGKILL, {_STOPPED_EARLY}), 4, (LAST,)),
    Kind("kill the caller", partial(_end, "caller", signal.SIGKILL, {-signal.SIGKILL}), 4, (LAST,)),
    Kind("terminate the caller", partial(_end, "caller", signal.SIGTERM, {130}), 3, (LAST,)),
    Kind("fill the scratch disk", _fill_scratch, 5, (LAST,), needs_mounts=True),
    Kind("fill the cache's disk", _fill_cache, 3, (LAST,), needs_mounts=True),
]
