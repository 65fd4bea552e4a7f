"""The two tasks that a worker is given: elaborate a job, and build a request."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from tlpool.adapter import environment
from tlpool.adapter.releases import speedups
from tlpool.cache.entries import is_binary
from tlpool.core import headers, messages
from tlpool.core.build_context import BuildContext
from tlpool.core.header_copies import HeaderCopies
from tlpool.core.messages import (
    Build,
    Built,
    Call,
    Code,
    Elaborate,
    Elaborated,
    Event,
    JobEnvironment,
    Waiting,
)
from tlpool.core.retry import RetryableError
from tlpool.nvcc import cubin
from tlpool.nvcc.plan import Plan
from tlpool.process.children import Children, ForkedProcess, TaskFailure
from tlpool.results import Status
from tlpool.worker import steps
from tlpool.worker.builder import Builder
from tlpool.worker.cores import Cores, CoreSlot, Meter, Stage
from tlpool.worker.parents import Parent, Parents


@dataclass(frozen=True)
class _Parked:
    python: ForkedProcess
    parent: Parent
    key: str


class Tasks:
    def __init__(
        self, start: messages.Start, children: Children, scratch: Path, tell: Callable[[Event], None]
    ) -> None:
        self._node = start.node
        self._tell = tell
        self._parked: dict[int, _Parked] = {}
        self._meters = weakref.WeakValueDictionary[int, Meter]()
        self.promoted: dict[int, int] = {}  # the new priorities of builds, which may not have begun
        self.code: dict[str, Code] = {}
        self.cores = Cores()
        self.parents = Parents(children, scratch, self.code)
        self.builder = Builder(self.cores, children, scratch, start.batch, start.is_resident)

    async def elaborate(self, command: Elaborate) -> Elaborated:
        meter = self._meter(command, command.priority)
        try:
            with contextlib.ExitStack() as held:
                parent = await self._parent(command.id, command.call, meter, held)
                async with meter.on_core(Stage.FRONT) as slot:
                    assert parent.python is not None
                    python, ran = await self._in_child(
                        parent.python, steps.RunJob(command.call), slot, "elaborate", held
                    )
                assert isinstance(ran, steps.JobEnded)
                if ran.parked and (request := ran.asked[0].request) and not request.callbacks:
                    self._parked[command.id] = _Parked(python, parent, request.key)
                    self.cores.expect(command.id, True)
                    held.pop_all()
        except TaskFailure as failure:
            return Elaborated(command.id, meter.outcome(failure.status, failure.error))
        outcome = meter.outcome(Status.FAILED if ran.error else Status.BUILT, ran.error)
        return Elaborated(command.id, outcome, (*ran.asked, *parent.asked))

    async def build(self, command: Build, reuse: bool = True) -> Built:
        priority = self.promoted.get(command.id, command.priority)
        meter = self._meters[command.id] = self._meter(command, priority)
        code = self.code.get(command.call.origin.code or "")
        context = _with_todays_headers(command, code)
        copies = None
        if code and (context.headers or command.request.flags):
            copies = self.builder.copy_code(code, command.call.environment.cwd or "")
        try:
            plan = await self._lower(command, meter, copies)
            self._tell(Waiting(command.id))
            with _compile_timeout(meter, command.call.environment):
                entries, usage = await self.builder.finish(
                    plan, meter, copies, context, command.cache_roots, reuse
                )
        except TaskFailure as failure:
            return Built(command.id, meter.outcome(failure.status, failure.error, failure.rejected))
        if context.headers and context != _with_todays_headers(command, code):
            self.builder.forget_binaries(context)
            raise RetryableError("a header changed while the kernel was compiled")
        if plan.device and usage.registers is None:  # the device binary came from the cache
            held = (data for entry in entries if is_binary(entry.path) for data in entry.files.values())
            usage = cubin.usage(b"".join(held)).with_launch(plan.usage)
        return Built(command.id, meter.outcome(), entries, usage, context)

    def promote(self, task: int, priority: int) -> None:
        self.promoted[task] = priority
        if meter := self._meters.get(task):
            meter.priority = priority

    def forget(self, digest: str) -> None:
        self.code.pop(digest, None)
        self.parents.forget_code(digest)
        self.builder.forget_code(digest)

    def unpark(self, task: int | None) -> None:
        if task is not None and (parked := self._parked.pop(task, None)):
            self.cores.expect(task, False)
            parked.python.close()
            self.parents.release(parked.parent)

    def _meter(self, command: Elaborate | Build, priority: int) -> Meter:
        meter = Meter(self.cores, self._node, priority, command.timeout)
        if command.call.is_logged:
            which = f"{command.request.key[:12]} " if isinstance(command, Build) else ""
            meter.on_trace = lambda text: self._tell(messages.Logged(command.id, which + text))
        return meter

    async def _lower(self, command: Build, meter: Meter, copies: HeaderCopies | None) -> Plan:
        request = command.request
        parked = self._parked.get(command.parked) if command.parked is not None else None
        with contextlib.ExitStack() as held:
            held.callback(self.unpark, command.parked)
            if command.parked is not None:
                self.cores.expect(command.parked, False)
            # Where TileLang runs the compiler itself, the child has to know of the copies.
            is_pooled = request.is_poolable and "pooled_nvcc" in speedups.on()
            if parked and parked.key == request.key and parked.python.alive and (is_pooled or not copies):
                async with meter.on_core(Stage.PARKED) as slot, slot.phase("lower"):
                    lowered = await _ask(parked.python, steps.Lower(request, None), meter, "lower")
            else:
                given = command.call.environment
                env = given.env | (copies.environment() if copies else {})
                step: steps.Step = steps.Lower(request, replace(given, env=env))
                if request.callbacks:
                    source = (await self._parent(command.id, command.call, meter, held)).python
                    step = steps.RunJob(command.call, lower=request.key)
                else:
                    source = await self.parents.warm()
                assert source is not None
                async with meter.on_core(Stage.FRONT, len(request.tir)) as slot:
                    _, lowered = await self._in_child(source, step, slot, "lower", held)
        assert isinstance(lowered, steps.Lowered)
        return lowered.plan

    async def _parent(self, task: int, call: Call, meter: Meter, held: contextlib.ExitStack) -> Parent:
        parent = await self.parents.acquire(call, meter, lambda: self._tell(Waiting(task)))
        held.callback(self.parents.release, parent)
        return parent

    async def _in_child(
        self, parent: ForkedProcess, step: steps.Step, slot: CoreSlot, phase: str, held: contextlib.ExitStack
    ) -> tuple[ForkedProcess, steps.Reply]:
        python = await parent.fork()
        held.callback(python.close)
        async with slot.phase(phase):
            return python, await _ask(python, step, slot.meter, phase)


def _with_todays_headers(command: Build, code: Code | None) -> BuildContext:
    """They may have been edited since the kernel was asked for."""
    asked, given = command.request.context, command.call.environment
    found = headers.digests(command.request, asked.variables, given.cwd or "", code.files if code else {})
    return replace(asked, headers=found)


@contextlib.contextmanager
def _compile_timeout(meter: Meter, context: JobEnvironment) -> Iterator[None]:
    """TileLang's own limit on nvcc, where it ends before the job's deadline."""
    limit = environment.compile_timeout(context.env)
    if limit is None or limit >= meter.remaining:
        yield
        return
    meter.timeout = meter.charged + limit
    try:
        yield
    except TaskFailure as failure:
        if failure.status is not Status.TIMEOUT:
            raise
        raise TaskFailure(Status.TIMEOUT, environment.overrun(context.env)) from None


async def _ask(python: ForkedProcess, step: steps.Step, meter: Meter, phase: str) -> Any:
    try:
        return await python.ask(step, phase, meter.remaining, compiles=phase == "lower")
    except TimeoutError:
        raise meter.expired(phase, await python.stack()) from None
    finally:
        meter.log += python.output.take()
