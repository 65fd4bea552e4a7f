"""Looking kernels up and publishing them, in processes of their own once one interpreter cannot keep up.

Each takes milliseconds of Python, so a caller's threads together manage some hundreds of kernels a second.
"""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

from tlpool.cache import notes, publishing
from tlpool.cache.store import Cache, CacheError
from tlpool.core.messages import Built, Message
from tlpool.core.request import Request, Usage
from tlpool.nvcc import cubin
from tlpool.process import capacity, framing

BUSY_CALLS = 200  # within a second
LEAST_CORES = 4
IDLE_SECONDS = 10


class _Find(Message, frozen=True):
    roots: tuple[str, ...]
    unwritable: str | None
    gpu: str
    request: Request


class _Publish(Message, frozen=True):
    roots: tuple[str, ...]
    note: notes.Note
    built: Built


class _Gathered(Message, frozen=True):
    path: str | None = None
    usage: Usage = Usage()
    error: str | None = None


_TASK, _GATHERED = framing.Decoder(_Find | _Publish), framing.Decoder(_Gathered)


class Gathering:
    """Its methods block, and are called from many threads. They raise CacheError."""

    def __init__(self) -> None:
        self._calls: deque[float] = deque(maxlen=BUSY_CALLS)
        self._idle: deque[_Helper] = deque()
        self._may_start = capacity.default_cores() >= LEAST_CORES

    def find(self, cache: Cache, gpu: str, request: Request) -> tuple[Path | None, Usage]:
        """The request's entry, if the cache has it. Either way the request is noted there."""
        done = self._in_helper(_Find(tuple(map(str, cache.roots)), cache.unwritable, gpu, request))
        return (Path(done.path) if done.path else None, done.usage) if done else _find(cache, gpu, request)

    def publish(self, cache: Cache, note: notes.Note, built: Built) -> Path:
        done = self._in_helper(_Publish(tuple(map(str, cache.roots)), note, built))
        return Path(done.path) if done and done.path else publishing.publish(cache, note, built)

    def close(self) -> None:
        self._may_start = False
        while helper := self._take_idle():
            helper.close()

    def _in_helper(self, task: _Find | _Publish) -> _Gathered | None:
        """None if it is for this thread to do. Both tasks may be done twice."""
        self._calls.append(now := time.monotonic())
        is_busy = len(self._calls) == BUSY_CALLS and now - self._calls[0] < 1
        helper = self._take_idle()
        try:
            if not (helper := helper or (_Helper() if is_busy and self._may_start else None)):
                return None
            done = helper.ask(task)
        except (OSError, EOFError):
            self._may_start &= bool(helper and helper.has_answered)
            if helper:
                helper.close()
            return None
        self._idle.append(helper)
        if done.error is not None:
            raise CacheError(done.error)
        return done

    def _take_idle(self) -> "_Helper | None":
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return None


class _Helper:
    """It ends when it has been idle for a while, or when the caller is gone."""

    def __init__(self) -> None:
        self.has_answered = False
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is the caller's to handle
            )
        self._reaper = threading.Thread(target=self._reap, name="tlpool-reap", daemon=True)
        self._reaper.start()

    def ask(self, task: _Find | _Publish) -> _Gathered:
        self._channel.sendall(framing.frame(framing.encode(task)), socket.MSG_NOSIGNAL)
        done: _Gathered = _GATHERED.decode(framing.receive(self._channel))
        self.has_answered = True
        return done

    def close(self) -> None:
        self._hang_up()
        self._reaper.join()
        self._channel.close()

    def _reap(self) -> None:
        self._process.wait()
        self._hang_up()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # a fork of the caller may hold either end too


def _find(cache: Cache, gpu: str, request: Request) -> tuple[Path | None, Usage]:
    path = cache.find(request.entry, request.context)
    note = notes.read(cache, request.key) if path else None
    usage = note.usage if note else _usage(path) if path else Usage()
    if path:
        publishing.publish_aliases(cache, request, request.context)
        cache.make_tilelangs_folders(request.entry)
    if cache.unwritable and (not path or cache.missing_folder(request.entry)):
        raise CacheError(cache.unwritable)
    if note is None and not cache.unwritable:  # for a miss too, so that a full cache fails it at once
        notes.write(cache, notes.Note(notes.FORMAT_VERSION, gpu, request, usage))
    return path, usage


def _usage(entry: Path) -> Usage:
    """Of an entry that another program built. Only lowering it would tell more."""
    with contextlib.suppress(OSError):
        for file in (*entry.glob("*.cubin"), *entry.glob("*.so")):
            return Usage(cubin.usage(file.read_bytes()).registers)
    return Usage()


@functools.lru_cache(16)
def _cache(roots: tuple[str, ...], unwritable: str | None = None) -> Cache:
    cache = Cache([*map(Path, roots)])
    cache.unwritable = unwritable
    return cache


def _do(task: _Find | _Publish) -> _Gathered:
    try:
        if isinstance(task, _Publish):
            return _Gathered(str(publishing.publish(_cache(task.roots), task.note, task.built)))
        path, usage = _find(_cache(task.roots, task.unwritable), task.gpu, task.request)
    except CacheError as error:
        return _Gathered(error=str(error))
    return _Gathered(str(path) if path else None, usage)


if __name__ == "__main__":
    with socket.socket(fileno=0) as caller, contextlib.suppress(EOFError, OSError):
        caller.settimeout(IDLE_SECONDS)
        while True:
            caller.sendall(framing.frame(framing.encode(_do(_TASK.decode(framing.receive(caller))))))
