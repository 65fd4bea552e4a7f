"""Building kernels that a program may soon ask for. A kernel that a program waits for goes first."""

import os
from collections.abc import Iterable
from concurrent.futures import Future

from tlpool.adapter import environment
from tlpool.cache.remote import settings
from tlpool.cache.store import Cache, roots_from
from tlpool.dispatch.executor import DEFAULT_TIMEOUT, Executor, JobGroup
from tlpool.errors import SetupError, log
from tlpool.results import Result, Status
from tlpool.server import counts, protocol
from tlpool.server.client import ServerDispatcher


class Ahead:
    """No method waits for the server or raises its troubles. Unfinished builds end with this process."""

    def __init__(self, address: str | None = None, timeout: float | None = None) -> None:
        self.built = 0
        cache = Cache(roots_from(environment.setting(environment.CACHE_DIR)))
        server = ServerDispatcher(address, None)
        self._executor = Executor(
            cache, server, timeout or DEFAULT_TIMEOUT, server.env, is_named=False, remote=settings.current()
        )
        self._pending: set[Future[Result]] = set()
        self._is_finished = False

    def add(self, groups: Iterable[JobGroup], timeout: float | None = None) -> None:
        """`timeout` beats a sweep's own, which beats the one that this was made with."""
        try:
            for future in self._executor.submit(groups, timeout, protocol.AHEAD):
                self._pending.add(future)
                future.add_done_callback(self._on_done)
        except (SetupError, RuntimeError) as error:
            if not self._executor.closed:
                log.warning(f"{error} Some kernels are not built ahead.")

    def finish(self) -> None:
        """No more will be added. The server may go idle once the rest is built."""
        self._is_finished = True
        if not self._pending:
            self.cancel()

    def cancel(self) -> None:
        """Drop what no program waits for."""
        if self._executor.pid == os.getpid():  # a fork has no builds of its own
            self._executor.close(cancel=True)

    def _on_done(self, future: Future[Result]) -> None:
        artifacts = () if future.cancelled() else future.result().artifacts
        if built := sum(each.status is Status.BUILT for each in artifacts):
            self.built += built
            counts.add(counts.Counts(built_ahead=built))
        self._pending.discard(future)
        if self._is_finished:
            self.finish()
