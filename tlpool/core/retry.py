"""The retry policy. Whatever tries something again takes its limit from here.

A kernel's own failure is reported and never retried: an error, a timeout, a segfault or a passed limit.
Work that was lost through no evident fault of its own is retried by the nearest part that outlived it.
"""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

# For lost work: a task, a worker's start, a self-test, a copy to a node.
ATTEMPTS = 4
# A failure that may not be the work's own counts once it has come this often. The scheduler then starts
# to isolate a task, a worker gives up on importing TileLang, and tuning gives up on a GPU or a set-up.
CONFIRMATIONS = 2
# Seconds between the attempts of a task that met a full scratch disk, which others fill on and off.
DISK_PAUSES = tuple(2**attempt for attempt in range(ATTEMPTS - 1))
# Likewise for what passes on a shared file system: stale handles, busy files, and late visibility.
CACHE_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
CACHE_REST_SECONDS = 30
REMOTE_REST_SECONDS = 30  # for which a remote that has failed is not asked
UNSEEN = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY)  # from a change that this machine does not see yet
_TRANSIENT = (errno.ESTALE, errno.EBUSY, errno.EAGAIN)

_T = TypeVar("_T")


class RetryableError(Exception):
    """A process was lost, and the task may not be to blame."""


class CacheRetry:
    """Once it has waited in vain, it waits no more for a while: a lasting fault must not slow every job."""

    def __init__(self) -> None:
        self._rests_until = 0.0

    def __call__(
        self,
        attempt: Callable[[], _T],
        settled: Callable[[_T], object] = lambda _: True,
        also: tuple[int, ...] = (),
    ) -> _T:
        """Repeat `attempt` while it meets a passing error or is not `settled`. The last attempt stands."""
        if time.monotonic() > self._rests_until:
            for pause in CACHE_PAUSES:
                try:
                    if settled(result := attempt()):
                        return result
                except OSError as error:
                    if error.errno not in _TRANSIENT + also:
                        raise
                time.sleep(pause)
            self._rests_until = time.monotonic() + CACHE_REST_SECONDS
        return attempt()
