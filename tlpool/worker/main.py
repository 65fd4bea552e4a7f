"""The worker's program: it takes orders until its owner hangs up or dies, then leaves nothing."""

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
from tlpool.core.messages import Build, Built, Elaborate, Elaborated, Lost, News, Outcome
from tlpool.process import framing, system
from tlpool.process.children import Children, Failure, Mishap
from tlpool.results import Status, headline
from tlpool.worker.disk_space import Room
from tlpool.worker.tasks import Tasks

_ORDER = framing.Decoder(messages.Order)
_LOOK_SECONDS = 0.1  # a job can take some hundreds of megabytes in that time
_DISK_PAUSES = (1, 2, 4)  # a disk that others fill is full on and off
_TRIAL_ATTEMPTS = 3
_TRIAL_SECONDS = 300
_TRIAL_PRIORITY = 1 << 62


class Worker:
    def __init__(
        self, start: messages.Start, children: Children, scratch: Path, writer: asyncio.StreamWriter
    ) -> None:
        self._writer = writer
        self._children = children
        self._room = Room(scratch)
        self._trial_call = start.trial
        self._tasks = Tasks(start, children, scratch, self._tell)
        self._running: dict[int, asyncio.Task[None]] = {}
        self._trial_ids = itertools.count(1 << 62)
        self._trying = asyncio.Lock()
        self._next_trial: asyncio.Task[bool] | None = None

    def take(self, order: messages.Order) -> None:
        match order:
            case messages.Cores():
                self._tasks.cores.resize(order.count)
            case messages.Code():
                self._tasks.code[order.digest] = order
            case messages.Forget():
                self._tasks.forget(order.digest)
            case messages.Cancel():
                self._tasks.unpark(order.id)
                if order.id in self._running:
                    self._running[order.id].cancel()
            case Elaborate() | Build():
                task = self._running[order.id] = asyncio.create_task(self._do(order))
                task.add_done_callback(lambda _: self._forget(order, task))

    async def start(self) -> None:
        try:
            try:
                await self._tasks.parents.warm()
            except Failure:  # once more: the disk may have been full, or a helper killed
                await self._room.wait()
                await self._tasks.parents.warm()
        except Failure as failure:
            advice = "" if self._room.look() else f"\n{self._room.advice}"
            self._tell(messages.Broken(failure.error + advice))
            return
        self._tell(messages.Ready())
        if stub := self._tasks.parents.stub:
            self._tasks.finisher.precompile(stub)
        if self._trial_call and await self._is_sound():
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
                self._room.look()
                await asyncio.sleep(_LOOK_SECONDS if self._running else 1)
        raise EOFError

    async def _do(self, order: Elaborate | Build) -> None:
        try:
            news = await self._with_room(order)
            # A node that cannot build fails fastest, and so would drain the queue.
            doubtful = _error(news) and not (isinstance(news, Elaborated) and self._room.look())
            if not doubtful or await self._is_sound():
                self._tell(news)
        except Exception:
            self._tell(Lost(order.id, f"the worker hit a bug in tlpool:\n{traceback.format_exc()}"))

    async def _with_room(self, order: Elaborate | Build, reuse: bool = True) -> Elaborated | Built | Lost:
        """Do a task, and again if it failed for lack of disk space."""
        note = ""
        for pause in (*_DISK_PAUSES, None):
            began = time.monotonic()
            news = await self._attempt(order, reuse)
            error = _error(news)
            outcome = Outcome(Status.FAILED) if isinstance(news, Lost) else news.outcome
            if not error or outcome.status is Status.TIMEOUT:
                break
            if not self._room.explains(error + outcome.log, began):
                break
            self._tasks.unpark(order.id)
            if pause is None or not await self._room.wait():
                failure = replace(
                    outcome,
                    error=f"{error}\nThe scratch disk may be full. {self._room.advice}",
                    rejected=False,
                )
                return Built(order.id, failure) if isinstance(order, Build) else Elaborated(order.id, failure)
            await asyncio.sleep(pause)
            note = "tlpool: the scratch disk was full, so this was done again.\n"
        if note and not isinstance(news, Lost):
            return replace(news, outcome=replace(news.outcome, log=note + news.outcome.log))
        return news

    async def _attempt(self, order: Elaborate | Build, reuse: bool) -> Elaborated | Built | Lost:
        try:
            if isinstance(order, Elaborate):
                return await self._tasks.elaborate(order)
            built = await self._tasks.build(order, reuse)
        except (Mishap, OSError) as mishap:
            return Lost(order.id, str(mishap))
        for entry in built.entries:  # where TileLang ran ptxas itself, it has hashed whatever came out
            for name, data in entry.files.items():
                if name.endswith((".cubin", ".so")) and entries.is_cut_short(data):
                    return Lost(order.id, f"{name} was cut short")
        return built

    def _forget(self, order: Elaborate | Build, task: "asyncio.Task[None]") -> None:
        if self._running.get(order.id) is task:
            del self._running[order.id]
        if isinstance(order, Build):
            self._tasks.unpark(order.parked)  # in case it was cancelled before it began

    async def _is_sound(self) -> bool:
        """Whether a trial that starts after now succeeds, so that a failure is the kernel's own."""
        if self._trial_call is None:
            return True
        self._next_trial = self._next_trial or asyncio.create_task(self._trial(self._trial_call))
        return await asyncio.shield(self._next_trial)

    async def _trial(self, call: messages.Call) -> bool:
        async with self._trying:
            self._next_trial = None
            for _ in range(_TRIAL_ATTEMPTS):
                news = await self._build_trial(call)
                if not isinstance(news, Lost):
                    break
            if error := _error(news):
                self._tell(messages.Broken(f"it cannot build a trial kernel: {headline(error)}"))
            return not error

    async def _build_trial(self, call: messages.Call) -> Elaborated | Built | Lost:
        number = next(self._trial_ids)
        news = await self._with_room(Elaborate(number, _TRIAL_PRIORITY, _TRIAL_SECONDS, call))
        if not isinstance(news, Elaborated) or not news.asked or (request := news.asked[0].request) is None:
            return news
        order = Build(number, _TRIAL_PRIORITY, _TRIAL_SECONDS, call, request, parked=number)
        return await self._with_room(order, reuse=False)

    def _tell(self, news: News) -> None:
        if not self._writer.is_closing():
            self._writer.write(framing.frame(framing.encode(news)))


def _error(news: Elaborated | Built | Lost) -> str | None:
    return news.reason if isinstance(news, Lost) else news.outcome.error


async def _serve(channel: socket.socket, scratch: Path, owner: int) -> None:
    children = Children()
    reader, writer = await asyncio.open_unix_connection(sock=channel)
    try:
        with system.owning(scratch):
            try:
                start = _ORDER.decode(await framing.receive_async(reader))
                assert isinstance(start, messages.Start)
                worker = Worker(start, children, scratch, writer)

                async def listen() -> None:
                    while True:
                        worker.take(_ORDER.decode(await framing.receive_async(reader)))

                await asyncio.gather(listen(), worker.start(), worker.watch(owner))
            finally:
                children.kill_all()
    except (EOFError, Mishap):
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
