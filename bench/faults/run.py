"""One run of the pool's caller, as seen from outside, and what must hold of its results."""

import contextlib
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.faults.checks import Visible
from bench.faults.round import JOB_SECONDS, PATIENCE_SECONDS, Violation, wait

CACHE_FULL, LATE = "fill the cache's disk", "late visibility"


@dataclass(frozen=True)
class Submitted:
    gpu: str
    steps: tuple[int, ...]  # its kernels. A job with none is meant to fail
    faults: Sequence[str] = ()  # of its wave


class Run:
    def __init__(self, events: Path, **settings: object) -> None:
        events.write_text("")
        self._events = events.open()
        self._partial = ""
        self.jobs: list[Submitted] = []
        self.results: list[dict] = []
        self.landed: list[str] = []  # as the caller's storage reports them
        self.killed = False
        arguments = json.dumps({"events": str(events), "timeout": JOB_SECONDS, **settings})
        self.process = subprocess.Popen(
            [sys.executable, "-m", "bench.faults.caller", arguments],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # if its group were orphaned while it is frozen, it would get SIGHUP
        )

    def read(self) -> "Run":
        *lines, self._partial = (self._partial + self._events.read()).split("\n")
        for event in map(json.loads, lines):
            if "landed" in event:
                self.landed.append(event["landed"])
            else:
                self.results.append(event)
        return self

    def in_flight(self) -> set[int]:
        return set(range(len(self.jobs))) - {each["job"] for each in self.read().results}

    def submit(self, job: Submitted) -> None:
        self._order(job=len(self.jobs), gpu=job.gpu, steps=job.steps)
        self.jobs.append(job)

    def arm(self, fault: str | None, seed: int = 0) -> None:
        self._order(fault=fault, seed=seed)

    def require(self, condition: Callable[[], object], otherwise: str) -> None:
        wait(lambda: condition() or self.process.poll() is not None, PATIENCE_SECONDS)
        if not condition():
            ended = "" if self.process.poll() is None else f" (the caller exited with {self.process.poll()})"
            raise Violation(otherwise + ended)

    def end(self) -> None:
        self.process.stdin.close()
        self.require(lambda: self.process.poll() is not None, "the sweep did not end")
        self.read()
        self._events.close()
        if self.process.returncode and not self.killed:
            raise Violation(f"the caller exited with {self.process.returncode}")

    def _order(self, **order: object) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(order).encode() + b"\n")


def is_excused(result: dict, job: Submitted) -> bool:
    return CACHE_FULL in job.faults and "cannot be written: No space left" in (result["error"] or "")


def wrong_results(
    jobs: Sequence[Submitted], results: Sequence[dict], was_killed: bool, before: Visible, after: Visible
) -> Iterator[str]:
    counts = Counter(result["job"] for result in results)
    for number in range(len(jobs)):
        if counts[number] > 1 or not (counts[number] or was_killed):
            yield f"job {number} got {counts[number]} results"
    built = set()
    for result in results:
        number, job = result["job"], jobs[result["job"]]
        well = result["status"] in ("built", "cached") and len(result["artifacts"]) == len(job.steps)
        is_right = well if job.steps else "meant to fail" in (result["error"] or "")
        if not (is_right or is_excused(result, job)):
            yield f"job {number} ended as {result['status']} under {job.faults}: {result['error']}"
        if result["artifacts"].keys() - after.keys():
            yield f"job {number} is {result['status']}, but its entry is not in the cache"
        its = {path for path, status in result["artifacts"].items() if status == "built"}
        if its & before.keys() and LATE not in job.faults:
            yield f"job {number} built a kernel that was in the cache"
        built |= its
    if not any(job.faults for job in jobs) and built != after.keys() - before.keys():
        yield "the rerun's count of built kernels is not that of the missing ones"
