"""One GPU, as a sweep drives it. Here is the rule of blame: only a failure in a fresh process counts.

A process is fresh for a kernel if it has launched no other.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tlpool.core import measurement
from tlpool.core.measurement import Answer, Card, Fault, Load, Open, Ran, Run
from tlpool.core.messages import Context, Heartbeat
from tlpool.fleet.gpu_connection import Line
from tlpool.process import framing
from tlpool.process.handle import WorkerGone
from tlpool.results import TrialStatus, headline

START_SECONDS = 600
FINAL_ROUNDS = 8
FINAL_LAUNCHES = 12

_ANSWER = framing.Decoder(measurement.Answer)


class Setback(NamedTuple):
    """A failure that is not known to be the kernel's, and so is never saved."""

    fault: Fault


class Station:
    def __init__(
        self, line: Line, context: Context, load: Callable[[str], Load], timeout: float, trial_timeout: float
    ) -> None:
        self.line = line
        self._context, self._load = context, load
        self._timeout, self._trial_timeout = timeout, trial_timeout
        self._faults = 0
        self._running = False
        self._launched: set[str | None] = set()
        self._case: Open | None = None
        self._loaded: str | None = None

    def open(self) -> Card:
        self.line.open()
        return self._begin()

    def ask(
        self, case: Open, key: str | None = None, step: measurement.Step | None = None
    ) -> Answer | Setback:
        """Open the case, load the kernel and take the step, as far as they are given."""
        while True:
            # Two folders' modules of one name cannot both be imported.
            if not self._running or (self._case and _surroundings(self._case) != _surroundings(case)):
                self._begin()
            fresh = self._launched <= {key}
            answer = self._attempt(case, key, step)
            if fresh or not isinstance(answer, Fault | Setback):
                return answer

    def final(self, case: Open, keys: Sequence[str]) -> dict[str, Ran] | tuple[str, Answer | Setback]:
        """Time the kernels in turns, so that heat and clocks treat all alike. A failure ends it."""
        samples: dict[str, tuple[float, ...]] = dict.fromkeys(keys, ())
        for turn in range(FINAL_ROUNDS):
            for key in [*keys[turn % len(keys) :], *keys[: turn % len(keys)]]:
                faults, run = self._faults, Run(key, check=not turn, launches=FINAL_LAUNCHES)
                ran = self.ask(case, key, run)
                # A kernel that fails only now and then must get through a whole final alone to be cleared.
                for _ in range(FINAL_ROUNDS if self._faults > faults else 0):
                    if isinstance(ran, Ran) and ran.status is TrialStatus.OK:
                        ran = self.ask(case, key, run)
                if not isinstance(ran, Ran) or ran.status is not TrialStatus.OK:
                    return key, ran
                samples[key] += ran.samples
        return {key: Ran(TrialStatus.OK, None, samples[key]) for key in keys}

    def _attempt(self, case: Open, key: str | None, step: measurement.Step | None) -> Answer | Setback:
        if self._case is not case or key is None:
            answer = self._exchange(case, self._timeout)
            if isinstance(answer, Fault):
                return Setback(answer)
            self._case, self._loaded = case, None
            if key is None:
                return answer
        assert step is not None
        if self._loaded != key:
            if isinstance(answer := self._exchange(self._load(key), self._timeout), Fault):
                return Setback(Fault(TrialStatus.FAILED, f"Before the kernel was launched: {answer.error}"))
            self._loaded = key
        self._launched.add(key)
        answer = self._exchange(step, self._trial_timeout if isinstance(step, Run) else self._timeout)
        return (
            Setback(answer) if isinstance(answer, Fault) and measurement.is_passing(answer.error) else answer
        )

    def _begin(self) -> Card:
        self._forget()
        answer = self._exchange(measurement.Begin(self._context), START_SECONDS)
        if isinstance(answer, Fault):
            raise WorkerGone(f"the GPU process cannot start: {headline(answer.error).rstrip('.')}")
        assert isinstance(answer, Card)
        self._running = True
        return answer

    def _exchange(self, step: measurement.Step, timeout: float) -> Answer:
        self.line.send(framing.encode(measurement.Order(step, timeout)))
        while isinstance(answer := _ANSWER.decode(self.line.receive()), Heartbeat):
            pass
        if isinstance(answer, Fault):
            self._faults += 1
            self._forget()
        answered: Answer = answer
        return answered

    def _forget(self) -> None:
        self._running, self._launched = False, set()
        self._case = self._loaded = None


def as_ran(answer: Answer | Setback) -> Ran:
    if isinstance(answer, Setback):
        return Ran(answer.fault.status, answer.fault.error)
    if isinstance(answer, Fault):
        return Ran(answer.status, answer.error)
    assert isinstance(answer, Ran)
    return answer


def _surroundings(case: Open) -> object:
    return case.job.origin.path
