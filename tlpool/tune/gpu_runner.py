"""One GPU, as a sweep drives it. Here is the rule of blame: only a failure in a fresh process counts.

A process is fresh for a kernel if it has launched no other.
"""

from collections.abc import Callable, Sequence

from msgspec import structs

from tlpool.core import measurement
from tlpool.core.measurement import Card, Fault, GpuReply, Launch, Load, Measurement, OpenCase
from tlpool.core.messages import Heartbeat, JobEnvironment
from tlpool.fleet.gpu_connection import GpuConnection
from tlpool.process import framing
from tlpool.process.fork_server import START_SECONDS
from tlpool.process.handle import WorkerGone
from tlpool.results import TrialStatus, headline

FINAL_ROUNDS = 8
FINAL_LAUNCHES = 12

_ANSWER = framing.Decoder(measurement.GpuReply)


class SetupFailure(Fault, frozen=True):
    """A failure that is not known to be the kernel's, and so is never saved."""


class GpuRunner:
    def __init__(
        self,
        connection: GpuConnection,
        context: JobEnvironment,
        load: Callable[[str], Load],
        timeout: float,
        trial_timeout: float,
        number: int = 0,
    ) -> None:
        self.connection, self._number = connection, number
        self.node: str | None = None
        self._context, self._load = context, load
        self._timeout, self._trial_timeout = timeout, trial_timeout
        self._faults = 0
        self._running = False
        self._launched: set[str | None] = set()
        self._case: OpenCase | None = None
        self._loaded: str | None = None

    def open(self) -> Card:
        self.connection.open()
        return self._begin()

    def ask(
        self, case: OpenCase, key: str | None = None, step: measurement.GpuStep | None = None
    ) -> GpuReply:
        """Open the case, load the kernel and take the step, as far as they are given."""
        while True:
            # Two folders' modules of one name cannot both be imported.
            if not self._running or (self._case and _surroundings(self._case) != _surroundings(case)):
                self._begin()
            fresh = self._launched <= {key}
            answer = self._attempt(case, key, step)
            if fresh or not isinstance(answer, Fault):
                return answer

    def final(self, case: OpenCase, keys: Sequence[str]) -> dict[str, Measurement] | tuple[str, GpuReply]:
        """Time the kernels in turns, so that heat and clocks treat all alike. A failure ends it."""
        samples: dict[str, tuple[float, ...]] = dict.fromkeys(keys, ())
        for turn in range(FINAL_ROUNDS):
            for key in [*keys[turn % len(keys) :], *keys[: turn % len(keys)]]:
                faults, run = self._faults, Launch(key, check=not turn, launches=FINAL_LAUNCHES)
                ran = self.ask(case, key, run)
                # A kernel that fails only now and then must get through a whole final alone to be cleared.
                for _ in range(FINAL_ROUNDS if self._faults > faults else 0):
                    if isinstance(ran, Measurement) and ran.status is TrialStatus.OK:
                        ran = self.ask(case, key, run)
                if not isinstance(ran, Measurement) or ran.status is not TrialStatus.OK:
                    return key, ran
                samples[key] += ran.samples
        return {key: Measurement(TrialStatus.OK, None, samples[key], self._number) for key in keys}

    def _attempt(self, case: OpenCase, key: str | None, step: measurement.GpuStep | None) -> GpuReply:
        if self._case is not case or key is None:
            opening = case if key is None else structs.replace(case, hints=None)  # they are wanted once
            answer = self._exchange(opening, self._timeout)
            if isinstance(answer, Fault):
                return SetupFailure(answer.status, answer.error)
            self._case, self._loaded = case, None
            if key is None:
                return answer
        assert step is not None
        if self._loaded != key:
            if isinstance(answer := self._exchange(self._load(key), self._timeout), Fault):
                return SetupFailure(TrialStatus.FAILED, f"Before the kernel was launched: {answer.error}")
            self._loaded = key
        self._launched.add(key)
        answer = self._exchange(step, self._trial_timeout if isinstance(step, Launch) else self._timeout)
        if isinstance(answer, Fault) and measurement.is_transient(answer.error):
            return SetupFailure(answer.status, answer.error)
        return structs.replace(answer, gpu=self._number) if isinstance(answer, Measurement) else answer

    def _begin(self) -> Card:
        self._forget()
        answer = self._exchange(measurement.Begin(self._context), START_SECONDS)
        if isinstance(answer, Fault):
            raise WorkerGone(f"the GPU process cannot start: {headline(answer.error).rstrip('.')}")
        assert isinstance(answer, Card)
        self._running, self.node = True, answer.node
        return answer

    def _exchange(self, step: measurement.GpuStep, timeout: float) -> GpuReply:
        self.connection.send(framing.encode(measurement.GpuCommand(step, timeout)))
        while isinstance(answer := _ANSWER.decode(self.connection.receive()), Heartbeat):
            pass
        if isinstance(answer, Fault):
            self._faults += 1
            self._forget()
        answered: GpuReply = answer
        return answered

    def _forget(self) -> None:
        self._running, self._launched = False, set()
        self._case = self._loaded = None


def lost(reason: str) -> SetupFailure:
    return SetupFailure(TrialStatus.CRASHED, reason)


def as_measurement(answer: GpuReply) -> Measurement:
    if isinstance(answer, Fault):
        return Measurement(answer.status, answer.error)
    assert isinstance(answer, Measurement)
    return answer


def _surroundings(case: OpenCase) -> object:
    return case.job.origin.path
