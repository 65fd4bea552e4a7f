"""The remote as jobs use it: whatever goes wrong is a miss and a warning."""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tlpool.cache import notes, publishing
from tlpool.cache.remote import store
from tlpool.cache.remote.bucket import RemoteError
from tlpool.cache.remote.objects import ObjectRefused, Packed
from tlpool.cache.remote.settings import THREADS, RemoteSettings
from tlpool.cache.store import Cache, CacheError
from tlpool.core import retry
from tlpool.core.request import Request, Usage

Warn = Callable[[str], object]
_Wanted = TypeVar("_Wanted")
_Got = TypeVar("_Got")
_SAME_OUTAGE_SECONDS = 600


class _Outage:
    """Its warning stays the same while it lasts, so that whoever shows warnings can show it once."""

    def __init__(self) -> None:
        self._failed = -math.inf
        self._warning = ""

    def note(self, warning: str) -> None:
        self._warning = self.recent() or warning
        self._failed = time.monotonic()

    def recent(self, seconds: float = _SAME_OUTAGE_SECONDS) -> str | None:
        return self._warning if time.monotonic() < self._failed + seconds else None


class Remote:
    """After a failure it is left alone for a while. Reading goes on if only writing has failed."""

    def __init__(self, settings: RemoteSettings) -> None:
        self.settings = settings
        self._store = store.RemoteStore(settings)
        self._reading, self._writing = _Outage(), _Outage()
        self._threads = ThreadPoolExecutor(THREADS, "tlpool-transfer")

    def pull(self, cache: Cache, gpu: str, requests: Sequence[Request], warn: Warn) -> list[Request]:
        """Returns those that it has added to the cache."""

        def pull_one(request: Request) -> bool:
            if (packed := self._find(request, warn)) is None:
                return False
            usage = packed.note.usage if packed.note else Usage()
            try:
                cache.publish(packed.entry)
                notes.write(cache, notes.Note(notes.FORMAT_VERSION, gpu, request, usage))
                publishing.publish_aliases(cache, request, request.context)
            except CacheError:  # the build meets it too, and reports it
                return False
            return True

        return [each for each, pulled in zip(requests, self._each(pull_one, requests), strict=True) if pulled]

    def push(self, cache: Cache, paths: Sequence[str], warn: Warn) -> list[str]:
        """Returns those that the remote has now."""

        def push_one(path: str) -> bool:
            try:
                return self.add(store.from_cache(cache, path), warn)
            except CacheError as error:
                warn(str(error))
                return False

        return [] if self.settings.read_only else [*itertools.compress(paths, self._each(push_one, paths))]

    def add(self, packed: Packed, warn: Warn) -> bool:
        """Whether the remote has it now. Raises CacheError if no object can hold it."""
        rest = retry.REMOTE_REST_SECONDS
        if not (self._reading.recent(rest) or self._writing.recent(rest)):
            try:
                self._store.add(packed)
                return True
            except ObjectRefused as error:
                warn(self._refusal(error))
                return False
            except RemoteError as error:
                self._writing.note(
                    f"The remote {self.settings} cannot be written: {error}. Kernels stay in the cache, and "
                    "`tlpool cache push` uploads them. With --remote-read-only, none is tried."
                )
        warn(self._reading.recent() or self._writing.recent() or "")
        return False

    def _find(self, request: Request, warn: Warn) -> Packed | None:
        if not self._reading.recent(retry.REMOTE_REST_SECONDS):
            try:
                return self._store.find(request)
            except ObjectRefused as error:
                warn(self._refusal(error))
                return None
            except RemoteError as error:
                self._reading.note(
                    f"The remote {self.settings} cannot be read: {error}. Kernels are built without it."
                )
        warn(self._reading.recent() or "")
        return None

    def _refusal(self, error: ObjectRefused) -> str:
        """It names no object, so that many make one warning."""
        return (
            f"The remote {self.settings} holds objects that are {error.state}, so their kernels are built. "
            "`tlpool cache verify --remote URL` names them."
        )

    def _each(self, work: Callable[[_Wanted], _Got], tasks: Sequence[_Wanted]) -> list[_Got]:
        try:
            results = (self._threads.map if len(tasks) > 1 else map)(work, tasks)
        except RuntimeError:  # executors stop with the main thread
            results = map(work, tasks)
        return list(results)
