"""The worker's program: it takes commands until its owner hangs up or dies, then leaves nothing."""

import asyncio
import itertools
import time
import traceback

from msgspec.structs import replace

from tlpool.core import elf, messages, retry
from tlpool.core.messages import Build, Built, Elaborate, Elaborated, Lost, Outcome
from tlpool.core.request import Request
from tlpool.process import framing
from tlpool.process.children import TaskFailure
from tlpool.process.supervisor import Supervisor, main
from tlpool.results import Status, headline
from tlpool.worker import uploads
from tlpool.worker.disk_space import DiskSpace
from tlpool.worker.tasks import Tasks

_COMMAND = framing.Decoder(messages.Command)
_LOOK_SECONDS = 0.1  # a job can take some hundreds of megabytes in that time
_KEPT_TIR_BYTES = 32 << 20
_SELF_TEST_SECONDS = 300
_SELF_TEST_PRIORITY = 1 << 62


class Worker:
    def __init__(self, start: messages.Start, supervisor: Supervisor) -> None:
        self._tell = supervisor.tell
        self._watchdog = supervisor.children.watchdog
        self._disk = DiskSpace(supervisor.scratch)
        self._self_test_call, self._is_doubted = start.self_test, start.is_doubted
        self._tasks = Tasks(start, supervisor.children, supervisor.scratch, self._tell)
        self._made: dict[str, Request] = {}  # the latest requests, which the pool need not send back
        self._running: dict[int, asyncio.Task[None]] = {}
        self._self_test_ids = itertools.count(1 << 62)
        self._trying = asyncio.Lock()
        self._has_elaborated = False  # until then, a job's error may be this machine's
        self._next_self_test: asyncio.Task[bool] | None = None

    def take(self, command: messages.Command) -> None:
        match command:
            case messages.SetCores():
                self._tasks.cores.resize(command.count)
            case messages.Code():
                self._tasks.code[command.digest] = command
            case messages.Forget():
                self._tasks.forget(command.digest)
            case messages.Promote() if command.id in self._running:
                self._tasks.promote(command.id, command.priority)
            case messages.Cancel():
                self._tasks.unpark(command.id)
                if command.id in self._running:
                    self._running[command.id].cancel()
            case Elaborate() | Build():
                task = self._running[command.id] = asyncio.create_task(self._do(command))
                task.add_done_callback(lambda _: self._forget(command, task))

    async def start(self) -> None:
        for attempt in range(1, retry.CONFIRMATIONS + 1):  # the disk may have been full, or a helper killed
            try:
                await self._tasks.parents.warm()
                break
            except TaskFailure as failure:
                if attempt == retry.CONFIRMATIONS:
                    advice = "" if self._disk.look() else f"\n{self._disk.advice}"
                    return self._tell(messages.Broken(failure.error + advice))
                await self._disk.wait()
        self._tell(messages.Ready(self._tasks.parents.unbuilt | self._tasks.builder.unbuilt))
        if stub := self._tasks.parents.stub:
            self._tasks.builder.linker.precompile(stub)
        if self._is_doubted and await self._is_sound():
            self._tell(messages.Passed())

    async def watch(self) -> None:
        while True:
            self._tell(messages.Heartbeat())
            if not self._running:
                self._tasks.parents.forget_failures()
            beat = time.monotonic() + 1
            while time.monotonic() < beat:
                self._watchdog.look()
                self._disk.look()
                await asyncio.sleep(_LOOK_SECONDS if self._running else 1)

    async def _do(self, command: Elaborate | Build) -> None:
        if isinstance(command, Build) and not command.request.tir:
            if not (made := self._made.pop(command.request.key, None)):
                return self._tell(Lost(command.id, "the worker no longer holds the request", blame=False))
            command = replace(command, request=replace(command.request, tir=made.tir, script=made.script))
        try:
            event = await self._with_disk_space(command)
            if isinstance(event, Elaborated):
                self._keep(event)
            elif isinstance(event, Built) and isinstance(command, Build) and command.upload and event.entries:
                event = await uploads.upload(command, event)
            if await self._can_tell(event):
                self._tell(event)
        except Exception:
            lost = Lost(command.id, f"the worker hit a bug in tlpool:\n{traceback.format_exc()}")
            if await self._can_tell(lost):
                self._tell(lost)

    async def _can_tell(self, event: Elaborated | Built | Lost) -> bool:
        """A node that cannot build fails fastest, and so would drain the queue."""
        if not _error(event) or (
            isinstance(event, Elaborated) and self._has_elaborated and self._disk.look()
        ):
            return True
        return await self._is_sound()

    async def _with_disk_space(
        self, command: Elaborate | Build, reuse: bool = True
    ) -> Elaborated | Built | Lost:
        """Do a task, and again if it failed for lack of disk space."""
        note = ""
        for pause in (*retry.DISK_PAUSES, None):
            began = time.monotonic()
            event = await self._attempt(command, reuse)
            error = _error(event)
            outcome = Outcome(Status.FAILED) if isinstance(event, Lost) else event.outcome
            if not error or outcome.status is Status.TIMEOUT:
                break
            if not self._disk.explains(error + outcome.log, began):
                break
            self._tasks.unpark(command.id)
            if pause is None or not await self._disk.wait():
                failure = replace(
                    outcome,
                    error=f"{error}\nThe scratch disk may be full. {self._disk.advice}",
                    rejected=False,
                )
                return (
                    Built(command.id, failure)
                    if isinstance(command, Build)
                    else Elaborated(command.id, failure)
                )
            if command.call.is_logged:
                self._tell(messages.Logged(command.id, "is tried again, since the scratch disk was full"))
            await asyncio.sleep(pause)
            note = "tlpool: the scratch disk was full, so this was done again.\n"
        if note and not isinstance(event, Lost):
            return replace(event, outcome=replace(event.outcome, log=note + event.outcome.log))
        return event

    async def _attempt(self, command: Elaborate | Build, reuse: bool) -> Elaborated | Built | Lost:
        try:
            if isinstance(command, Elaborate):
                elaborated = await self._tasks.elaborate(command)
                self._has_elaborated |= not elaborated.outcome.error
                return elaborated
            built = await self._tasks.build(command, reuse)
        except (retry.RetryableError, OSError) as error:
            return Lost(command.id, str(error))
        for entry in built.entries:  # where TileLang ran ptxas itself, it has hashed whatever came out
            for name, data in entry.files.items():
                if name.endswith((".cubin", ".so")) and elf.is_cut_short(data):
                    return Lost(command.id, f"{name} was cut short")
        return built

    def _keep(self, event: Elaborated) -> None:
        self._made |= {asked.request.key: asked.request for asked in event.asked if asked.request}
        size = sum(len(request.tir) + len(request.script) for request in self._made.values())
        while size > _KEPT_TIR_BYTES:
            oldest = self._made.pop(next(iter(self._made)))
            size -= len(oldest.tir) + len(oldest.script)

    def _forget(self, command: Elaborate | Build, task: "asyncio.Task[None]") -> None:
        if self._running.get(command.id) is task:
            del self._running[command.id]
            self._tasks.promoted.pop(command.id, None)
        if isinstance(command, Build):
            self._tasks.unpark(command.parked)  # in case it was cancelled before it began

    async def _is_sound(self) -> bool:
        """Whether a self-test that starts after now succeeds, so that a failure is the kernel's own."""
        if self._self_test_call is None:
            return True
        self._next_self_test = self._next_self_test or asyncio.create_task(
            self._self_test(self._self_test_call)
        )
        return await asyncio.shield(self._next_self_test)

    async def _self_test(self, call: messages.Call) -> bool:
        async with self._trying:
            self._next_self_test = None
            for _ in range(retry.ATTEMPTS):
                try:
                    event = await self._build_self_test(call)
                except Exception as bug:
                    event = Lost(0, repr(bug))
                if not isinstance(event, Lost):
                    break
            if error := _error(event):
                self._tell(messages.Broken(f"it cannot build a self-test kernel: {headline(error)}"))
            return not error

    async def _build_self_test(self, call: messages.Call) -> Elaborated | Built | Lost:
        number = next(self._self_test_ids)
        event = await self._with_disk_space(Elaborate(number, _SELF_TEST_PRIORITY, _SELF_TEST_SECONDS, call))
        if (
            not isinstance(event, Elaborated)
            or not event.asked
            or (request := event.asked[0].request) is None
        ):
            return event
        command = Build(number, _SELF_TEST_PRIORITY, _SELF_TEST_SECONDS, call, request, parked=number)
        return await self._with_disk_space(command, reuse=False)


def _error(event: Elaborated | Built | Lost) -> str | None:
    return event.reason if isinstance(event, Lost) else event.outcome.error


async def _serve(supervisor: Supervisor) -> None:
    worker = Worker(_COMMAND.decode(await supervisor.receive()), supervisor)

    async def listen() -> None:
        while True:
            worker.take(_COMMAND.decode(await supervisor.receive()))

    await asyncio.gather(listen(), worker.start(), worker.watch())


if __name__ == "__main__":
    main(_serve)
