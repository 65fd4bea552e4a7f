"""Who gets the next free core, and the account of each task's time."""

import asyncio
import contextlib
import enum
import itertools
import shlex
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

from tlpool.core.messages import Outcome
from tlpool.process.children import TaskFailure
from tlpool.results import Span, Status


class Stage(enum.IntEnum):
    """Within one priority, the lower stage goes first."""

    PARKED = 0  # lowering in a child that already holds memory
    BATCH = 1
    FINISH = 2  # ptxas and the link
    FRONT = 3  # importing, elaborating and lowering
    SPARE = 4  # a batch that could still grow


Rank = tuple[int, Stage, float]


@dataclass(eq=False)
class _CoreClaim:
    rank: Callable[[], Rank]
    granted: asyncio.Future[int]


class Cores:
    def __init__(self) -> None:
        self.count = 0
        self._busy: dict[int, Stage] = {}
        self._claims: list[_CoreClaim] = []
        self._expected: set[int] = set()

    def resize(self, count: int) -> None:
        self.count = count
        self._grant()

    def expect(self, task: int, expected: bool) -> None:
        """A job was elaborated, and the pool will say in a moment whether to lower its kernel."""
        (self._expected.add if expected else self._expected.discard)(task)
        asyncio.get_running_loop().call_soon(self._grant)

    def lowering(self) -> int:
        return len(self._expected) + sum(
            stage in (Stage.PARKED, Stage.FRONT) for stage in self._busy.values()
        )

    def contended(self) -> bool:
        return len(self._busy) + len(self._claims) >= self.count

    def front_waits(self, priority: int, other_than: Callable[[], Rank]) -> bool:
        ranks = (claim.rank() for claim in self._claims if claim.rank != other_than)
        return any(stage in (Stage.PARKED, Stage.FRONT) and -first >= priority for first, stage, _ in ranks)

    @contextlib.asynccontextmanager
    async def hold(self, rank: Callable[[], Rank]) -> AsyncIterator[int]:
        """`rank` is asked again whenever a core is free; the least goes first, then the oldest."""
        loop = asyncio.get_running_loop()
        claim = _CoreClaim(rank, loop.create_future())
        self._claims.append(claim)
        loop.call_soon(self._grant)
        try:
            yield await asyncio.shield(claim.granted)
        finally:
            if claim.granted.done():
                del self._busy[claim.granted.result()]
            else:
                self._claims.remove(claim)
            # Not at once: what this step leads to should claim before the core is given away.
            loop.call_later(0.001, self._grant)

    def _grant(self) -> None:
        while self._claims and len(self._busy) < self.count:
            claim = min(self._claims, key=lambda claim: claim.rank())
            if claim.rank()[1] is Stage.SPARE and self._expected:
                return  # or the last kernel of every sweep would just miss its batch
            core = next(core for core in itertools.count() if core not in self._busy)
            self._busy[core] = claim.rank()[1]
            self._claims.remove(claim)
            claim.granted.set_result(core)


@dataclass
class Meter:
    """One task's deadline, which counts only the time that it holds a core, and its record."""

    cores: Cores
    node: str
    priority: int
    timeout: float
    charged: float = 0.0
    log: str = ""
    seconds: dict[str, float] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    on_trace: Callable[[str], None] | None = None  # takes the task's lines for the caller's debug log

    def trace(self, text: str, *args: object) -> None:
        if self.on_trace:
            self.on_trace(text % args)

    def trace_command(self, words: Sequence[str]) -> None:
        if self.on_trace:
            self.on_trace(f"runs {shlex.join(words)}")

    @property
    def remaining(self) -> float:
        return self.timeout - self.charged

    @contextlib.asynccontextmanager
    async def on_core(self, stage: Stage, cost: float = 0.0) -> AsyncIterator["CoreSlot"]:
        async with self.cores.hold(lambda: (-self.priority, stage, -cost)) as core:
            yield CoreSlot(self, core)

    def add(self, span: Span, share: float = 1.0) -> None:
        self.spans.append(span)
        self.seconds[span.phase] = self.seconds.get(span.phase, 0.0) + (span.end - span.start) * share

    def expired(self, phase: str, stack: str = "") -> TaskFailure:
        return TaskFailure(
            Status.TIMEOUT, f"The deadline of {self.timeout:g} s passed in phase {phase}.{stack}"
        )

    def outcome(
        self, status: Status = Status.BUILT, error: str | None = None, rejected: bool = False
    ) -> Outcome:
        return Outcome(status, error, self.log, self.seconds, tuple(self.spans), rejected)


@dataclass(frozen=True)
class CoreSlot:
    """A task's turn on a core."""

    meter: Meter
    core: int

    @contextlib.asynccontextmanager
    async def phase(self, name: str) -> AsyncIterator[None]:
        self.meter.trace("begins phase %s on core %s", name, self.core)
        start, began = time.time(), time.monotonic()
        try:
            yield
        except TimeoutError:
            raise self.meter.expired(name) from None
        finally:
            took = time.monotonic() - began
            self.meter.charged += took
            self.meter.add(Span(name, self.meter.node, self.core, start, start + took))
