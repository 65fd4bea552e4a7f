"""Feeds one parser in a process of its own, under caps on memory and time."""

import contextlib
import faulthandler
import mmap
import multiprocessing
import os
import pickle
import resource
import signal
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from random import Random

from bench.fuzz import guard
from bench.fuzz.lines import Lines
from bench.fuzz.parser import ACCEPTED, Parser
from tlpool.errors import log

MEMORY_BYTES = 1 << 30  # for the whole process
CPU_SECONDS = 2
WALL_SECONDS = 120  # for an input that waits for ever, or is stuck in native code
VIOLATION = "VIOLATION"
_TRACED_EVERY = 8  # tracing doubles an input's time
_MAX_INPUT_BYTES = 256 << 20
_KEPT_VARIABLES = ("PATH", "CUDA_HOME", "CUDA_PATH")  # a message holds the others, and may be saved


@dataclass(frozen=True)
class Plan:
    name: str
    seed: int
    inputs: int
    save: Path
    replay: Path | None = None


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    violations: dict[Path, str] = field(default_factory=dict)  # the first at each place, by its saved input
    lines: dict[str, tuple[int, list[int]]] = field(default_factory=dict)
    seconds: float = 0.0
    slowest: float = 0.0
    memory: int = 0


class _TooSlow(BaseException):
    pass


def run(make: Callable[[], Parser], plan: Plan) -> Tally:
    forks, tally = multiprocessing.get_context("fork"), Tally()
    reports, theirs = forks.Pipe(duplex=False)

    def save(number: int, data: bytes, text: str) -> None:
        if not (file := plan.replay):
            plan.save.mkdir(parents=True, exist_ok=True)
            (file := plan.save / f"{plan.name}-{plan.seed}-{number}").write_bytes(data)
        tally.violations[file] = text

    # In memory, where a synced write is free. `latest` outlives a process that dies of its input.
    with (
        tempfile.TemporaryDirectory(prefix="fuzz-", dir="/dev/shm") as folder,
        mmap.mmap(-1, _MAX_INPUT_BYTES) as latest,
    ):
        child = forks.Process(target=_feed_all, args=(make, plan, folder, latest, theirs), daemon=True)
        child.start()
        theirs.close()
        try:
            while not isinstance(report := reports.recv(), Tally):
                save(*report)
            report.violations = tally.violations
            return report
        except EOFError:
            child.join()
            if not latest[0]:
                raise RuntimeError(f"The harness for {plan.name} failed between two inputs.") from None
            save(*pickle.load(latest), f"The process ended with status {child.exitcode}.")
            tally.outcomes[VIOLATION] += 1
            return tally
        finally:
            child.kill()
            child.join()


def _feed_all(
    make: Callable[[], Parser], plan: Plan, folder: str, latest: mmap.mmap, reports: Connection
) -> None:
    given = plan.replay and plan.replay.read_bytes()
    parser = _prepare(make, folder)
    tally, lines, places = Tally(), Lines(parser.files), set()
    for number in range(1 if plan.replay else plan.inputs):
        data = parser.mutated(Random(f"{plan.name} {plan.seed} {number}")) if given is None else given
        latest.seek(0)
        pickle.dump((number, data), latest)
        began = time.process_time()
        try:
            with contextlib.nullcontext() if number % _TRACED_EVERY else lines.traced():
                outcome = _feed(parser, data)
        except (Exception, _TooSlow) as error:
            outcome = VIOLATION
            frames = traceback.extract_tb(error.__traceback__)
            own = [(frame.filename, frame.lineno) for frame in frames if "/tlpool/" in frame.filename]
            if (place := (type(error), own[-1] if own else str(error)[:80])) not in places:
                places.add(place)
                parts = traceback.format_exception(error, limit=-6)
                reports.send((number, data, "".join(part[:500] for part in parts)))
        latest[0] = 0
        tally.outcomes[outcome] += 1
        tally.slowest = max(tally.slowest, time.process_time() - began)
    tally.lines, tally.seconds = lines.by_file(), time.process_time()
    tally.memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    reports.send(tally)


def _prepare(make: Callable[[], Parser], folder: str) -> Parser:
    def stop(*_: object) -> None:
        raise _TooSlow(f"The input took over {CPU_SECONDS} CPU seconds.")

    os.chdir(folder)
    for name in os.environ.keys() - set(_KEPT_VARIABLES):
        del os.environ[name]
    log.setLevel("ERROR")
    parser = make()
    for seed in parser.seeds:  # which also does the imports, and asks the compilers for their versions
        outcome = parser.feed(seed)
        assert outcome.startswith(ACCEPTED), f"a valid input is {outcome}"
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    signal.signal(signal.SIGPROF, stop)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, file=2, chain=True)
    guard.install()
    return parser


def _feed(parser: Parser, data: bytes) -> str:
    guard.stopped.clear()
    signal.setitimer(signal.ITIMER_REAL, WALL_SECONDS)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        outcome = parser.feed(data)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_REAL, 0)
    assert not guard.stopped, f"it tried {guard.stopped[0]}"
    return outcome
