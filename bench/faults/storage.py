"""A shared file system's faults, injected under the cache's path in the caller's process."""

import errno
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from collections.abc import Callable

SPELL_SECONDS = 0.6  # how long a fault lasts, from the first call that meets it
YOUNG_SECONDS = 20  # only what was written this recently can be late

_READS = {"open", "stat", "os.listdir", "os.scandir"}
_CHANGES = {"write", "os.mkdir", "os.rename", "os.link", "os.rmdir", "os.remove"}
_MEETS = {"ESTALE": _READS | _CHANGES, "EBUSY": _CHANGES, "ENOSPC": {"write", "os.mkdir"}}
_PUBLISHED = re.compile(r".*/(kernels|cuda-binaries|notes-v\d+)/[^/]+")


class Storage:
    def __init__(self, root: str, landed: Callable[[str], None]) -> None:
        self._root, self._landed = root, landed
        self._fault: str | None = None
        self._lock = threading.RLock()
        self._inside = False
        sys.addaudithook(self._audit)
        os.stat, os.lstat = self._watched(os.stat), self._watched(os.lstat)  # these have no audit event

    def arm(self, fault: str | None, seed: int) -> None:
        with self._lock:
            self._chance = random.Random(seed)
            self._spared = self._chance.randrange(24)  # so that faults fall on every step of a publish
            self._hidden: dict[str, str] = {}
            self._ends: float | None = None
            self._fault = fault

    def _watched(self, stat: Callable) -> Callable:
        def watched(path, **options):
            self._audit("stat", (path,))
            return stat(path, **options)

        return watched

    def _audit(self, event: str, args: tuple) -> None:
        if not self._fault or event not in _MEETS["ESTALE"] or not str(args[0]).startswith(self._root):
            return
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            event = "write"
        with self._lock:
            if self._inside or (self._ends and time.monotonic() > self._ends):
                return
            self._inside = True
            try:
                self._meet(event, str(args[0]), args)
            finally:
                self._inside = False

    def _meet(self, event: str, path: str, args: tuple) -> None:
        if self._fault == "late":
            self._be_late(event, path, args)
        elif self._fault == "die":
            publishing = threading.current_thread().name.startswith("tlpool-publish")
            if publishing and "/staging/" in path and self._is_due():
                self._land()
                os.kill(os.getpid(), signal.SIGKILL)
        elif event in _MEETS.get(self._fault, ()) and self._is_due():
            self._fail(getattr(errno, self._fault), path)

    def _be_late(self, event: str, path: str, args: tuple) -> None:
        """A new entry or note, or one file of the entry, is there but cannot be seen yet."""
        if event == "os.rename" and "/kernels/" in str(args[1]) and not os.path.exists(args[1]):
            if self._chance.random() < 0.3:  # another machine publishes the same entry first
                os.rename(shutil.copytree(path, f"{path}.rival"), args[1])
                self._hidden[str(args[1])] = str(args[1])
                self._land()
        elif event in _READS and (match := _PUBLISHED.match(path)) and os.path.exists(item := match[0]):
            if item not in self._hidden and time.time() - os.stat(item).st_mtime < YOUNG_SECONDS:
                names = sorted(os.listdir(item)) if os.path.isdir(item) else []
                self._hidden[item] = self._chance.choice([item, *(f"{item}/{name}" for name in names)])
            if item in self._hidden and path.startswith(self._hidden[item]):
                self._fail(errno.ENOENT, path)

    def _is_due(self) -> bool:
        self._spared -= 1
        return self._spared < 0

    def _land(self) -> None:
        if self._ends is None:
            self._ends = time.monotonic() + SPELL_SECONDS
            self._landed(self._fault)

    def _fail(self, number: int, path: str) -> None:
        self._land()
        raise OSError(number, os.strerror(number), path)
