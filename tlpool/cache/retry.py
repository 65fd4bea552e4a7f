"""Waiting out what passes on a shared file system: stale handles, busy files, and late visibility."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)
REST_SECONDS = 30
UNSEEN = (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY)  # from a change that this machine does not see yet
_PASSING = (errno.ESTALE, errno.EBUSY, errno.EAGAIN)

_T = TypeVar("_T")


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
            for pause in PAUSES:
                try:
                    if settled(result := attempt()):
                        return result
                except OSError as error:
                    if error.errno not in _PASSING + also:
                        raise
                time.sleep(pause)
            self._rests_until = time.monotonic() + REST_SECONDS
        return attempt()
