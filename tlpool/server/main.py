"""The server's program: it gives its clients' jobs to one dispatcher, until it is idle or out of date."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import pickle
import resource
import signal
import socket
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import msgspec
from msgspec import structs

from tlpool.adapter import environment
from tlpool.cache.store import Cache
from tlpool.core import debug_log, gpus
from tlpool.core.messages import Call, Cancel, Code, Heartbeat
from tlpool.core.recording import Recorded
from tlpool.dispatch import remote_access
from tlpool.dispatch.destination import Destination
from tlpool.dispatch.dispatcher import Dispatcher
from tlpool.dispatch.executor import cancel_all
from tlpool.dispatch.job_state import JobFuture, JobState, Submission
from tlpool.errors import SetupError, log
from tlpool.fleet.interface import Fleet, FleetEvent
from tlpool.fleet.local import LocalFleet
from tlpool.jobs import Job
from tlpool.process import capacity, framing, system
from tlpool.results import Result
from tlpool.server import connection, folder, identity, protocol

_COMMAND = framing.Decoder(protocol.FromClient)
_BEAT_SECONDS = 0.5
_UPGRADE_SECONDS = 5  # between two looks for one
_SUBMISSIONS_KEPT = 16


class _Client:
    """One connection, and the jobs that came through it."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self.jobs: dict[int, JobFuture] = {}
        self.code: dict[str, Code] = {}
        self.imports: str | None = None  # the name of its modules in the worker
        self.submission = functools.lru_cache(_SUBMISSIONS_KEPT)(_submission)

    def tell(self, reply: protocol.FromServer) -> None:
        if not self._writer.is_closing():
            self._writer.write(framing.frame(framing.encode(reply)))

    def with_own_imports(self, call: Call) -> Call:
        """Another client's import may rest on what has changed since, such as an installed library."""
        self.imports = self.imports or uuid.uuid4().hex
        return structs.replace(call, origin=structs.replace(call.origin, code=self.imports))

    def beat(self) -> None:
        if not self._writer.transport.get_write_buffer_size():  # a stopped client reads nothing
            self.tell(Heartbeat())


class Server:
    def __init__(self, own: identity.ServerIdentity, address: Path, idle_seconds: float) -> None:
        self._identity, self._address, self._idle_seconds = own, address, idle_seconds
        self._socket = self._socket_now()
        self._dispatcher: asyncio.Future[Dispatcher]
        self._admitted: set[str] = set()
        self._clients: set[_Client] = set()
        self._numbers = itertools.count(1)
        self._used = time.monotonic()
        self._end: str | None = None  # why

    async def run(self, listener: socket.socket) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop, "it was told to")
        self._dispatcher = asyncio.create_task(asyncio.to_thread(Dispatcher, self._fleet))
        listening = await asyncio.start_unix_server(self._serve, sock=listener, backlog=socket.SOMAXCONN)
        looking = asyncio.create_task(self._look_for_upgrades())
        while not self._end:
            for client in self._clients:
                client.beat()
            await asyncio.sleep(_BEAT_SECONDS)
            if self._socket_now() != self._socket:
                self._stop("its socket is gone")
            elif not self._clients and time.monotonic() - self._used > self._idle_seconds:
                self._stop("it was idle")
            elif self._dispatcher.done() and (error := self._dispatcher.exception()):
                self._stop(str(error))
        looking.cancel()
        with contextlib.suppress(OSError), folder.locked(self._address.with_name(connection.START_LOCK)):
            if self._socket_now() == self._socket:
                self._address.unlink()
        listening.close()
        for client in self._clients:
            client.tell(protocol.Declined(f"The server ended, since {self._end}."))
        _note(f"ends, since {self._end}")
        if self._dispatcher.done() and not self._dispatcher.exception():
            await asyncio.to_thread(self._dispatcher.result().close)

    def _fleet(self, emit: Callable[[FleetEvent], None]) -> Fleet:
        if self._identity.address:
            from tlpool.fleet.ray.fleet import ClusterFleet

            cores = environment.cpu_limit(None)
            unused = Cache([self._address.parent])  # only replicas are read from it
            return ClusterFleet(emit, unused, self._identity.address, cores, True, "default", 0)
        cores = environment.cpu_limit(capacity.default_cores())
        fleet = LocalFleet(emit, cores, True, dict(os.environ), is_resident=True)
        fleet.admit(gpus.resolve("cpu"))  # which starts the worker before the first job comes
        return fleet

    def _stop(self, why: str) -> None:
        self._end = self._end or why

    def _socket_now(self) -> int | None:
        with contextlib.suppress(OSError):
            return self._address.stat().st_ino
        return None

    async def _look_for_upgrades(self) -> None:
        while await asyncio.to_thread(identity.digest, self._identity.watched) == self._identity.installed:
            await asyncio.sleep(_UPGRADE_SECONDS)
        self._stop("its packages or compilers have changed")

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            if not protocol.is_own_user(writer.get_extra_info("socket")):
                return
            self._clients.add(client := _Client(writer))
            try:
                client.beat()
                while True:
                    command = _COMMAND.decode(await framing.receive_async(reader, protocol.MAX_BYTES))
                    await self._take(command, client)
            except (EOFError, asyncio.CancelledError):
                pass
            except SetupError as error:
                client.tell(protocol.Declined(str(error)))
            except Exception as error:
                client.tell(protocol.Declined(f"The server cannot take a request: {error!r}."))
            finally:
                self._clients.remove(client)
                self._used = time.monotonic()
                cancel_all(list(client.jobs.values()))
                if client.imports:
                    self._dispatcher.result().forget(client.imports)

    async def _take(self, command: protocol.FromClient, client: _Client) -> None:
        if isinstance(command, Code):
            client.code[command.digest] = command
        elif isinstance(command, Cancel):
            if command.id in client.jobs:
                client.jobs.pop(command.id).cancel()
        else:
            dispatcher, call = await asyncio.shield(self._dispatcher), command.call
            profile = call.environment.profile
            if profile.name not in self._admitted:
                await asyncio.to_thread(dispatcher.admit, profile)
                self._admitted.add(profile.name)
            submission = await asyncio.to_thread(client.submission, command.terms)
            kernel = command.recorded and Recorded(Path(command.recorded[0]), command.recorded[1])
            future = client.jobs[command.id] = JobFuture(Job(kernel), profile.name)
            code = client.code.get(call.origin.code or "")
            if not (kernel or call.origin.code):
                call = client.with_own_imports(call)
            state = JobState(future, call, code, command.timeout, command.priority, submission)
            lines: list[tuple[float, str]] = []
            if call.is_logged:
                state.on_trace = functools.partial(_trace, f"job {next(self._numbers)}", call, lines)
            answer = functools.partial(self._answer, client, command.id, state, lines)
            future.add_done_callback(
                functools.partial(asyncio.get_running_loop().call_soon_threadsafe, answer)
            )
            dispatcher.submit(state)

    def _answer(
        self, client: _Client, job: int, state: JobState, lines: object, future: Future[Result]
    ) -> None:
        if client.jobs.pop(job, None) is None or future.cancelled():
            return
        if error := future.exception():
            client.tell(protocol.Declined(str(error)))
            if not self._identity.address:  # its worker is broken for good, and the next server's may not be
                self._stop("its worker cannot build")
        else:
            result = dataclasses.replace(future.result(), job=Job(None))
            client.tell(protocol.Done(job, pickle.dumps((result, lines)), state.warnings))


def _submission(terms: protocol.Terms) -> Submission:
    cache = Cache([*map(Path, terms.roots)])
    cache.open()
    destination = Destination((*map(Path, terms.destination),), terms.is_named)
    return Submission(
        cache, destination, terms.skips_builds, remote_access.shared(terms.remote) if terms.remote else None
    )


def _trace(job: str, call: Call, lines: list[tuple[float, str]], text: str) -> None:
    """The client gets the lines with its result, so only the server's log has those of a job that hangs."""
    line = debug_log.as_line(text, call.environment.env)
    lines.append((time.time(), line))
    _note(f"{job}: {line}")


class _ServerLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno != logging.WARNING:  # each client logs its own warnings
            _note(self.format(record))


def _note(text: str) -> None:
    with contextlib.suppress(OSError):  # the disk may be full
        os.write(2, f"{time.strftime('%F %T')} server {os.getpid()} {text}\n".encode(errors="replace"))


def _main(address: str, described: str, descriptor: str, idle_seconds: str) -> None:
    system.reset_signals()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each kernel that is waited for takes one
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))
    log.setLevel(logging.INFO)
    log.addHandler(_ServerLog())
    _note("starts")
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    own = msgspec.convert(json.loads(described), identity.ServerIdentity)
    asyncio.new_event_loop().run_until_complete(Server(own, Path(address), float(idle_seconds)).run(listener))
    os._exit(0)  # a thread may be stuck on a cluster or a file system


if __name__ == "__main__":
    _main(*sys.argv[1:])
