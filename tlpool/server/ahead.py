"""Building kernels that a program may soon ask for. A kernel that a program waits for goes first."""

import concurrent.futures
import os
import queue
import signal
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path

from tlpool.adapter import environment
from tlpool.cache.store import Cache, roots_from
from tlpool.core.recording import RecordedKernel
from tlpool.dispatch.executor import DEFAULT_TIMEOUT, Executor, JobGroup
from tlpool.errors import SetupError, log
from tlpool.results import Result, Status
from tlpool.server import counts, protocol
from tlpool.server.client import ServerDispatcher
from tlpool.server.connection import ServerLost
from tlpool.sources import job_groups


class Ahead:
    """No method waits for the server or raises its troubles. Unfinished builds end with this process."""

    def __init__(self, address: str | None = None, timeout: float | None = None) -> None:
        self.built = 0
        self._address, self._timeout = address, timeout
        self._roots = roots_from(environment.setting(environment.CACHE_DIR))
        self._groups: queue.SimpleQueue[Iterable[JobGroup] | None] = queue.SimpleQueue()
        self._executor: Executor | None = None
        self._is_cancelled = False
        # Signals stay with the caller's thread, since a launcher waits for them there.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        threading.Thread(target=self._run, name="tlpool-ahead", daemon=True).start()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def add(self, groups: Iterable[JobGroup]) -> None:
        self._groups.put(groups)

    def add_recorded(self, path: Path, kernels: Sequence[RecordedKernel]) -> None:
        self.add(job_groups.of_recorded(path, kernels))

    def finish(self) -> None:
        """No more will be added. The server may go idle once the rest is built."""
        self._groups.put(None)

    def cancel(self) -> None:
        """Drop what no program waits for."""
        self._is_cancelled = True
        self.finish()
        if self._executor and self._executor.pid == os.getpid():  # a fork shares the connection
            self._executor.close(cancel=True)

    def _run(self) -> None:
        try:
            server = ServerDispatcher(self._address, None)
            self._executor = Executor(Cache(self._roots), server, DEFAULT_TIMEOUT, server.env, False)
            futures = []
            while not self._is_cancelled and (groups := self._groups.get()) is not None:
                for future in self._executor.submit(groups, self._timeout, protocol.AHEAD):
                    future.add_done_callback(self._count)
                    futures.append(future)
            concurrent.futures.wait(futures)
        except (ServerLost, SetupError, OSError, RuntimeError) as error:
            if not self._is_cancelled:
                log.warning(f"{error} No more is built ahead.")
        finally:
            if self._executor:
                self._executor.close(cancel=True)

    def _count(self, future: Future[Result]) -> None:
        artifacts = () if future.cancelled() else future.result().artifacts
        if built := sum(each.status is Status.BUILT for each in artifacts):
            self.built += built
            counts.add(counts.Counts(built_ahead=built))
