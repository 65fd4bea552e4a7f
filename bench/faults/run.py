"""One run of the caller, as seen from outside."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

PATIENCE_SECONDS = 240  # below a job's deadline, so that no fault is mended by waiting that out


class Violation(Exception):
    """tlpool broke a promise."""


def wait(condition: Callable[[], object], seconds: float, pause: float = 0.05) -> object:
    deadline = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return value


class Run:
    def __init__(self, journal: Path, env: dict[str, str], **settings: object) -> None:
        journal.write_text("")
        self._journal = journal.open()
        self._partial = ""
        self.submitted = 0
        self.results: list[dict] = []
        self.landed: list[str] = []  # as the caller's storage reports them
        self.faults: list[str] = []  # all that were tried
        self.killed = False
        arguments = json.dumps({"journal": str(journal), **settings})
        self.process = subprocess.Popen(
            [sys.executable, "-m", "bench.faults.caller", arguments],
            stdin=subprocess.PIPE,
            env=env,
            bufsize=0,
            start_new_session=True,  # if its group were orphaned while it is frozen, it would get SIGHUP
        )

    def read(self) -> "Run":
        *lines, self._partial = (self._partial + self._journal.read()).split("\n")
        for event in map(json.loads, lines):
            if "submitted" in event:
                self.submitted += 1
            elif "landed" in event:
                self.landed.append(event["landed"])
            else:
                self.results.append(event)
        return self

    def arm(self, fault: str | None, seed: int = 0) -> None:
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps({"fault": fault, "seed": seed}).encode() + b"\n")

    def require(self, condition: Callable[[], object], otherwise: str) -> None:
        wait(lambda: condition() or self.process.poll() is not None, PATIENCE_SECONDS)
        if not condition():
            ended = "" if self.process.poll() is None else f" (the caller exited with {self.process.poll()})"
            raise Violation(otherwise + ended)

    def await_progress(self) -> None:
        """Until a kernel that was submitted after now has been built."""
        first = self.read().submitted
        self.require(
            lambda: any(each["job"] >= first and each["status"] == "built" for each in self.read().results),
            "no further kernel was built",
        )

    def await_those_in_flight(self) -> None:
        wanted = set(range(self.read().submitted))
        self.require(lambda: wanted <= {each["job"] for each in self.read().results}, "a job got no result")

    def end(self) -> None:
        self.process.stdin.close()
        self.require(lambda: self.process.poll() is not None, "the sweep did not end")
        self.read()
        if self.process.returncode and not self.killed:
            raise Violation(f"the caller exited with {self.process.returncode}")
