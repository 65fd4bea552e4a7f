"""The two kinds of client: a program that waits for one kernel, and a pool that has many jobs."""

import contextlib
import dataclasses
import functools
import itertools
import os
import pickle
import queue
import signal
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from pathlib import Path

from msgspec import structs

from tlpool.adapter import toolchain
from tlpool.cache.remote import settings
from tlpool.core import debug_log
from tlpool.core.gpus import Profile
from tlpool.core.messages import Cancel
from tlpool.core.recording import Recorded, RecordedKernel
from tlpool.dispatch.calls import Packer
from tlpool.dispatch.executor import JobTaker
from tlpool.dispatch.job_state import JobState
from tlpool.errors import log
from tlpool.jobs import Job
from tlpool.process import limits
from tlpool.results import Result
from tlpool.server import identity, protocol, running
from tlpool.server.connection import ServerConnection, ServerLost


def build(
    kernel: RecordedKernel,
    roots: Sequence[Path],
    timeout: float,
    address: str | None,
    warn: Callable[[str], object] = log.warning,
) -> Result:
    """Each call has its own connection, so threads, forks and Ctrl-C need no care. Raises ServerLost."""
    wanted = identity.current(address)
    packer = Packer(kernel.gpu, {} if address else None, wanted.env)
    call, code = packer.pack(Job(Recorded(Path(), kernel), _base=""))
    call, cache = structs.replace(call, is_logged=debug_log.is_on()), tuple(map(str, roots))
    running.log_state(address)
    terms = protocol.Terms(0, cache, cache, is_named=True, remote=settings.current())
    with contextlib.closing(ServerConnection(wanted)) as server:
        if code:
            server.send(code)
        server.send(protocol.Submit(0, terms, call, timeout, protocol.WAITED_FOR, ("The kernel", kernel)))
        done = server.receive()
    result = _opened(done, kernel.request.name)
    for warning in done.warnings:
        if warning not in result.log:
            warn(warning)
    return result


def _opened(done: protocol.Done, label: object) -> Result:
    answer: tuple[Result, list[tuple[float, str]]] = pickle.loads(done.result)
    for when, line in answer[1]:
        debug_log.debug_at(when, f"{label}: {line}")
    return answer[0]


class ServerDispatcher:
    """Takes a dispatcher's place. If the server is lost, its jobs go to the one that `make_own` gives."""

    def __init__(self, address: str | None, make_own: Callable[[], JobTaker] | None) -> None:
        """No method waits for the server. With no `make_own`, a loss cancels the jobs."""
        limits.settings()  # these refuse a bad variable here, and not in the server
        limits.idle_seconds()
        wanted = identity.current(address)
        running.log_state(address)
        # Jobs carry whatever differs from `env`. The server's own worker needs it all, and a node must not.
        self.env, self.ships_code = dict(os.environ) if address else wanted.env, bool(address)
        self._variables = {} if address else identity.job_variables()
        self._outbox: queue.SimpleQueue[protocol.FromClient | None] = queue.SimpleQueue()
        self._make_own = make_own
        self._own: JobTaker | None = None
        self._is_over = False
        self._lock = threading.RLock()
        self._ids = itertools.count()
        self._jobs: dict[int, JobState] = {}
        self._profiles: list[Profile] = []
        self._sent_code: set[str] = set()
        self._warn_once = functools.lru_cache(None)(log.warning)
        # Signals stay with the caller's thread, since a launcher waits for them there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        threading.Thread(target=self._listen, args=[wanted], name="tlpool-listen", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def admit(self, profile: Profile) -> None:
        with self._lock:
            if self._own:
                self._own.admit(profile)
            elif not self.ships_code:
                toolchain.require(profile)
            self._profiles.append(profile)

    def submit(self, state: JobState) -> None:
        with self._lock:
            if self._is_over:
                return self._do_without(state)
            self._jobs[job := next(self._ids)] = state
        given, recorded = state.submission, state.recorded
        terms = protocol.Terms(
            given.id,
            tuple(map(str, given.cache.roots)),
            tuple(map(str, given.destination.roots)),
            given.destination.is_named,
            given.skips_builds,
            given.remote.settings if given.remote else None,
        )
        if state.code and state.code.digest not in self._sent_code:
            self._sent_code.add(state.code.digest)
            self._outbox.put(state.code)
        kernel = (str(recorded.source), recorded.kernel) if recorded else None
        call, given_env = state.call, state.call.environment
        if not recorded:
            own = structs.replace(given_env, env=self._variables | given_env.env)
            call = structs.replace(call, environment=own)
        self._outbox.put(protocol.Submit(job, terms, call, state.timeout, state.priority, kernel))
        state.future.add_done_callback(functools.partial(self._on_done, job))

    def close(self) -> None:
        with self._lock:
            self._is_over = True
        self._outbox.put(None)
        if self._own:
            self._own.close()

    def _send(self, server: ServerConnection) -> None:
        with contextlib.closing(server), contextlib.suppress(ServerLost):  # `_listen` then hears of it
            while (message := self._outbox.get()) is not None:
                server.send(message)

    def _on_done(self, job: int, future: Future[Result]) -> None:
        if future.cancelled() and self._jobs.pop(job, None) is not None:
            future.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
            self._outbox.put(Cancel(job))

    def _listen(self, wanted: identity.ServerIdentity) -> None:
        try:
            server = ServerConnection(wanted)
            threading.Thread(target=self._send, args=[server], name="tlpool-send", daemon=True).start()
            while True:
                done = server.receive()
                if state := self._jobs.get(done.id):
                    for warning in done.warnings:
                        self._warn_once(warning)
                    result = dataclasses.replace(_opened(done, state.future), job=state.future.job)
                    with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
                        state.future.set_result(result)
                        del self._jobs[done.id]
        except Exception as error:  # whatever it is, no caller may wait for ever
            self._outbox.put(None)
            self._take_over(error)

    def _take_over(self, error: Exception) -> None:
        with self._lock:
            if self._is_over:
                return
            self._is_over = True
            then = (
                "This process goes on with its own workers." if self._make_own else "No more is built ahead."
            )
            log.warning(f"{error} {then}")
            states = [state for job in list(self._jobs) if (state := self._jobs.pop(job, None))]
            for state in states:
                self._do_without(state)

    def _do_without(self, state: JobState) -> None:
        if self._make_own is None:
            state.future.cancel()
            state.future.set_running_or_notify_cancel()
            return
        try:
            if self._own is None:
                self._own = self._make_own()
                for profile in self._profiles:
                    self._own.admit(profile)
            self._own.submit(state)
        except Exception as error:
            with contextlib.suppress(InvalidStateError):
                state.future.set_exception(error)
