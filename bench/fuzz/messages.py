"""The server's messages: requests through the real server and dispatcher, and replies through the client.

An input is all that one end sends on a connection. The boundaries are the worker, which would unpickle a
job, the remote that a request names, and the pickled result in a reply. None of them is reached.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest import mock

import msgspec

from bench.fuzz import guard, mutations
from bench.fuzz.parser import ACCEPTED, HERE, SAMPLES, refusal
from tlpool import Job, Status
from tlpool.adapter import context
from tlpool.cache.remote.settings import RemoteSettings
from tlpool.cache.store import Cache
from tlpool.core import gpus, messages
from tlpool.core.build_context import BuildContext
from tlpool.dispatch import remote_access
from tlpool.dispatch.dispatcher import Dispatcher
from tlpool.dispatch.executor import Executor, JobGroup
from tlpool.errors import log
from tlpool.fleet.interface import FleetEvent, WorkerMessage, WorkerOffer
from tlpool.process import framing
from tlpool.server import connection, identity, main, protocol
from tlpool.server.client import ServerDispatcher
from tlpool.sources import job_groups

_DECLINED = {
    "a message cannot be understood": r"cannot take a request: BadMessage",
    "over the limit": r"cannot take a request: TooLarge",
    "its cache cannot be written": r"The cache directory .* cannot be written",
}
_LOST = {
    "the server ended": r"^The server ended\. Its log",
    "a message cannot be understood": "^The server's answer cannot be understood",
}
_CONNECTIONS = 500  # to one server, which remembers each GPU type that it is told of
_COMMAND, _REPLY = framing.Decoder(messages.Command), framing.Decoder(protocol.FromServer)


class _Fleet:
    """It reads each command as a worker does, and answers that the task has failed."""

    ships_code = False

    def __init__(self, emit: Callable[[FleetEvent], None]) -> None:
        self._emit, self._gpus = emit, frozenset[str]()

    def admit(self, profile: gpus.Profile) -> None:
        self._gpus |= {profile.name}
        self._emit(WorkerOffer("worker", "node", self._gpus, 2))

    def send(self, worker: str, command: messages.Command) -> None:
        task, failed = _COMMAND.decode(framing.encode(command)), messages.Outcome(Status.FAILED, "No worker.")
        if answer := {messages.Elaborate: messages.Elaborated, messages.Build: messages.Built}.get(
            type(task)
        ):
            self._emit(WorkerMessage(worker, answer(task.id, failed)))

    def note_demand(self, *_: object) -> None: ...
    def close(self) -> None: ...


class _Stream(asyncio.StreamReader):
    """A client that sends all it has, and hangs up once each of its jobs has been answered."""

    def __init__(self, data: bytes, server: main.Server) -> None:
        super().__init__()
        self.feed_data(data)
        self._left, self._server, self.replies = len(data), server, []
        self._answered = asyncio.Event()

    async def readexactly(self, size: int) -> bytes:
        if (left := self._left - size) < 0:
            while any(client.jobs for client in self._server._clients):
                self._answered.clear()
                await self._answered.wait()
            self.feed_eof()
        self._left = left
        return await super().readexactly(size)

    def answer(self, frame: bytes) -> None:
        self.replies.append(frame)
        self._answered.set()


class Requests:
    files = ("process/framing.py", "server/protocol.py", "server/main.py")

    def __init__(self) -> None:
        context.counterpart(BuildContext(nvcc="any"))  # which starts nvcc
        self._conversations = _sent_by_a_pool()
        self.seeds = [_framed(each) for each in self._conversations]
        remote_access.shared = lambda settings: None
        main._note = lambda text: None  # the server's log
        self._errors: list[logging.LogRecord] = []
        log.addFilter(self._errors.append)
        self._loop, self._count = asyncio.new_event_loop(), 0
        self._loop.set_exception_handler(lambda _, trouble: log.error("%s", trouble))
        self._channel, _ = socket.socketpair()
        self._identity, self._server = identity.current(), None

    def mutated(self, chance: Random) -> bytes:
        return _mutated(chance, self._conversations)

    def feed(self, data: bytes) -> str:
        replies = [_REPLY.decode(frame[8:]) for frame in self.replies_to(data)]
        # The client names its cache, so the server may try any folder. The guard has made those read-only.
        guard.stopped[:] = [what for what in guard.stopped if " of " not in what]
        if self._errors or self._server._end:
            self._count, errors, self._errors[:] = 0, list(self._errors), []
            cause = errors[0].exc_info[1] if errors and errors[0].exc_info else None
            raise cause or AssertionError(f"one client has cost the others their jobs: {errors or replies}")
        if declined := [reply.reason for reply in replies if isinstance(reply, protocol.Declined)]:
            return refusal(declined[0], _DECLINED)
        is_answered = any(isinstance(reply, protocol.Done) for reply in replies)
        return f"{ACCEPTED}, and a job answered" if is_answered else f"{ACCEPTED}, with no job to answer"

    def replies_to(self, data: bytes) -> list[bytes]:
        if self._count % _CONNECTIONS == 0:
            self._start_server()
        self._count += 1
        return self._loop.run_until_complete(self._serve(data))

    def _start_server(self) -> None:
        toolchain = None
        if self._server:
            (old := self._server._dispatcher.result()).close()
            toolchain = old._access._toolchain
            for name in os.listdir():
                shutil.rmtree(name, ignore_errors=True)
        self._server = main.Server(self._identity, Path("no.sock"), 60)
        self._server._dispatcher = self._loop.create_future()
        self._server._dispatcher.set_result(dispatcher := Dispatcher(_Fleet))
        dispatcher._access.gathering.close()  # it would start processes
        dispatcher._access._toolchain = toolchain or dispatcher._access._toolchain

    async def _serve(self, data: bytes) -> list[bytes]:
        stream = _Stream(data, self._server)
        writer = SimpleNamespace(
            write=stream.answer,
            close=lambda: None,
            is_closing=lambda: False,
            get_extra_info=lambda _: self._channel,
            transport=SimpleNamespace(get_write_buffer_size=lambda: 0),
        )
        await self._server._serve(stream, writer)
        return stream.replies


class Replies:
    files = ("process/framing.py", "server/connection.py")

    def __init__(self) -> None:
        server = Requests()
        sent = [*server.seeds[:-1], server.seeds[0] + framing.frame(b"no message")]
        self._conversations = [[frame[8:] for frame in server.replies_to(each)] for each in sent]
        self.seeds = [_framed(each) for each in self._conversations]

    def mutated(self, chance: Random) -> bytes:
        return _mutated(chance, self._conversations)

    def feed(self, data: bytes) -> str:
        def connect(_: object) -> socket.socket:
            ours, theirs = socket.socketpair()
            with theirs, contextlib.suppress(BlockingIOError):
                theirs.send(
                    data, socket.MSG_DONTWAIT
                )  # what does not fit is a server that died in mid-answer
            return ours

        connection._connect_or_start, answers = connect, 0
        try:
            with contextlib.closing(connection.ServerConnection(None)) as server:
                while True:
                    assert isinstance(server.receive(), protocol.Done)
                    answers += 1
        except connection.ServerLost as error:
            if error.__cause__ is None:
                return f"{ACCEPTED}: the server declines"
            outcome = refusal(error, _LOST)
            return f"{ACCEPTED}: a job's result" if answers and "ended" in outcome else outcome


def _sent_by_a_pool() -> list[list[bytes]]:
    """The messages of a real client for a recorded kernel, one that carries headers, and a cancelled job."""
    recorded = [job_groups.read([SAMPLES / name], [])[0] for name in ("v1.tlrec", "v2.tlrec")]
    named = JobGroup([Job("kernels:gemm", (64, 64), {"stages": 2})], gpus.resolve("H100"))
    ours, theirs = socket.socketpair()
    theirs.sendall(framing.frame(framing.encode(messages.Heartbeat())))
    with (
        mock.patch.object(connection, "_connect_or_start", lambda _: ours),
        mock.patch.object(context, "working_folder", lambda: str(HERE)),
    ):
        server = ServerDispatcher(None, None)
        pool = Executor(Cache([HERE / "cache"]), server, 300, server.env, True, RemoteSettings("/remote"))
        groups = [JobGroup(group.jobs[:1], group.gpu) for group in (*recorded, named)]
        *_, last = pool.submit(groups)
        last.cancel()
        plain, code, including, job, cancel = (framing.receive(theirs) for _ in range(5))
        pool.close(cancel=True)
    return [[plain], [code, including], [job], [job, cancel]]


def _framed(bodies: list[bytes]) -> bytes:
    return b"".join(map(framing.frame, bodies))


def _mutated(chance: Random, conversations: list[list[bytes]]) -> bytes:
    bodies = list(chance.choice(conversations))
    at = chance.choice([-1, chance.randrange(len(bodies))])
    match mutations.pick(chance, stream=15, order=3, body=12, value=50, json=20):
        case "stream":
            return mutations.of_bytes(chance, _framed(bodies))
        case "order":
            bodies = chance.choices([body for each in conversations for body in each], k=chance.randrange(5))
        case "body":
            bodies[at] = mutations.of_bytes(chance, bodies[at])
        case "value":
            bodies[at] = mutations.to_msgpack(mutations.of_value(chance, msgspec.msgpack.decode(bodies[at])))
        case "json":  # the form of a message whose text is not UTF-8
            value = mutations.of_value(chance, msgspec.msgpack.decode(bodies[at]))
            bodies[at] = b"\xc1" + mutations.to_json(value)
    return _framed(bodies)
