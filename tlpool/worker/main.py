"""The worker's program: it takes commands until its owner hangs up or dies, then leaves nothing."""

import asyncio
import contextlib
import itertools
import os
import resource
import socket
import sys
import time
import traceback
from pathlib import Path

from msgspec.structs import replace

from tlpool.cache import entries
from tlpool.core import messages
from tlpool.core.messages import Build, Built, Elaborate, Elaborated, Event, Lost, Outcome
from tlpool.process import framing, system
from tlpool.process.children import Children, RetryableError, TaskFailure
from tlpool.results import Status, headline
from tlpool.worker.disk_space import DiskSpace
from tlpool.worker.tasks import Tasks

_COMMAND = framing.Decoder(messages.Command)
_LOOK_SECONDS = 0.1  # a job can take some hundreds of megabytes in that time
_DISK_PAUSES = (1, 2, 4)  # a disk that others fill is full on and off
_SELF_TEST_ATTEMPTS = 3
_SELF_TEST_SECONDS = 300
_SELF_TEST_PRIORITY = 1 << 62


class Worker:
    def __init__(
        self, start: messages.Start, children: Children, scratch: Path, writer: asyncio.StreamWriter
    ) -> None:
        self._writer = writer
        self._children = children
        self._disk = DiskSpace(scratch)
        self._self_test_call = start.self_test
        self._tasks = Tasks(start, children, scratch, self._tell)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._self_test_ids = itertools.count(1 << 62)
        self._trying = asyncio.Lock()
        self._next_self_test: asyncio.Task[bool] | None = None

    def take(self, command: messages.Command) -> None:
        match command:
            case messages.SetCores():
                self._tasks.cores.resize(command.count)
            case messages.Code():
                self._tasks.code[command.digest] = command
            case messages.Forget():
                self._tasks.forget(command.digest)
            case messages.Cancel():
                self._tasks.unpark(command.id)
                if command.id in self._running:
                    self._running[command.id].cancel()
            case Elaborate() | Build():
                task = self._running[command.id] = asyncio.create_task(self._do(command))
                task.add_done_callback(lambda _: self._forget(command, task))

    async def start(self) -> None:
        try:
            try:
                await self._tasks.parents.warm()
            except TaskFailure:  # once more: the disk may have been full, or a helper killed
                await self._disk.wait()
                await self._tasks.parents.warm()
        except TaskFailure as failure:
            advice = "" if self._disk.look() else f"\n{self._disk.advice}"
            self._tell(messages.Broken(failure.error + advice))
            return
        self._tell(messages.Ready())
        if stub := self._tasks.parents.stub:
            self._tasks.builder.precompile(stub)
        if self._self_test_call and await self._is_sound():
            self._tell(messages.Passed())

    async def watch(self, owner: int) -> None:
        # The channel may outlive the owner, in a process that the owner forked.
        while os.getppid() == owner:
            self._tell(messages.Heartbeat())
            self._children.kill_orphans()
            if not self._running:
                self._tasks.parents.forget_failures()
            beat = time.monotonic() + 1
            while time.monotonic() < beat:
                self._children.watchdog.look()
                self._disk.look()
                await asyncio.sleep(_LOOK_SECONDS if self._running else 1)
        raise EOFError

    async def _do(self, command: Elaborate | Build) -> None:
        try:
            event = await self._with_disk_space(command)
            # A node that cannot build fails fastest, and so would drain the queue.
            doubtful = _error(event) and not (isinstance(event, Elaborated) and self._disk.look())
            if not doubtful or await self._is_sound():
                self._tell(event)
        except Exception:
            self._tell(Lost(command.id, f"the worker hit a bug in tlpool:\n{traceback.format_exc()}"))

    async def _with_disk_space(
        self, command: Elaborate | Build, reuse: bool = True
    ) -> Elaborated | Built | Lost:
        """Do a task, and again if it failed for lack of disk space."""
        note = ""
        for pause in (*_DISK_PAUSES, None):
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
            await asyncio.sleep(pause)
            note = "tlpool: the scratch disk was full, so this was done again.\n"
        if note and not isinstance(event, Lost):
            return replace(event, outcome=replace(event.outcome, log=note + event.outcome.log))
        return event

    async def _attempt(self, command: Elaborate | Build, reuse: bool) -> Elaborated | Built | Lost:
        try:
            if isinstance(command, Elaborate):
                return await self._tasks.elaborate(command)
            built = await self._tasks.build(command, reuse)
        except (RetryableError, OSError) as error:
            return Lost(command.id, str(error))
        for entry in built.entries:  # where TileLang ran ptxas itself, it has hashed whatever came out
            for name, data in entry.files.items():
                if name.endswith((".cubin", ".so")) and entries.is_cut_short(data):
                    return Lost(command.id, f"{name} was cut short")
        return built

    def _forget(self, command: Elaborate | Build, task: "asyncio.Task[None]") -> None:
        if self._running.get(command.id) is task:
            del self._running[command.id]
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
            for _ in range(_SELF_TEST_ATTEMPTS):
                event = await self._build_self_test(call)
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

    def _tell(self, event: Event) -> None:
        if not self._writer.is_closing():
            self._writer.write(framing.frame(framing.encode(event)))


def _error(event: Elaborated | Built | Lost) -> str | None:
    return event.reason if isinstance(event, Lost) else event.outcome.error


async def _serve(channel: socket.socket, scratch: Path, owner: int) -> None:
    children = Children()
    reader, writer = await asyncio.open_unix_connection(sock=channel)
    try:
        with system.owning(scratch):
            try:
                start = _COMMAND.decode(await framing.receive_async(reader))
                assert isinstance(start, messages.Start)
                worker = Worker(start, children, scratch, writer)

                async def listen() -> None:
                    while True:
                        worker.take(_COMMAND.decode(await framing.receive_async(reader)))

                await asyncio.gather(listen(), worker.start(), worker.watch(owner))
            finally:
                children.kill_all()
    except (EOFError, RetryableError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # the tasks' own clean-up has nothing left to do


def main() -> None:
    owner = os.getppid()
    system.wake_when_orphaned()
    system.reset_signals()
    system.adopt_orphans()
    with contextlib.suppress(ValueError, OSError):  # each child takes several descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashed job would leave half a gigabyte
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    asyncio.run(_serve(channel, Path(sys.argv[2]), owner))


if __name__ == "__main__":
    main()
