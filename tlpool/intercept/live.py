"""The policy of `run` and `enable`: a miss is built by the server, or failing that by the program."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tlpool.adapter import environment
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.cache import notes
from tlpool.cache.remote import settings
from tlpool.cache.store import Cache
from tlpool.core import build_context, debug_log
from tlpool.core.recording import RecordedKernel
from tlpool.core.request import Request
from tlpool.intercept import interruptions
from tlpool.process.session import Live
from tlpool.results import PULL_PHASE, Status, headline
from tlpool.server import counts
from tlpool.server.counts import Counts

_NO_DEADLINE = 1e6  # as in stock TileLang, in effect
_REST_SECONDS = 300  # after a loss, or each miss would wait for a server that cannot work

# What became of the entries that this process has asked for. Each is counted once.
_provided: set[Path] = set()
_left_to_program: set[Path] = set()
_overruns: dict[tuple[Path, float | None], str] = {}  # by timeout too, since a later `enable` may allow more
_explained: set[str] = set()  # the reasons for a fallback, and the remote's warnings
_lost = (-float("inf"), "")  # when, and why


class Fallback(Exception):
    def __init__(self, reason: str, text: str) -> None:
        self.reason, self.text = reason, text


class LivePolicy:
    def __init__(self, options: Live, say: Callable[[str], None], on_count: Callable[[Counts], None]) -> None:
        self._options, self._say, self._on_count = options, say, on_count

    def provide(self, entries: Sequence[str], make: Callable[[], RecordedKernel]) -> None:
        """Returns when the first entry is in the cache, or the program is to compile it."""
        began, place, found = time.monotonic(), Path(entries[0]), None
        try:
            roots = environment.cache_roots()
            place, *aliases = (roots[0] / entry for entry in entries)
            found = next((root / entries[0] for root in roots if os.path.lexists(root / entries[0])), None)
            if place in _left_to_program or (found and _provided & {place, *aliases}):
                return
            if found and not _is_stale(found, make):
                debug_log.debug("hit %s", found)
                _provided.add(place)
                return self._count(Counts(hits=1), began)
            debug_log.debug("%s %s", "stale" if found else "miss", found or place)
            if (place, self._options.timeout) not in _overruns:
                self._count(self._build(entries[0], roots, make()), began)
        except Exception as error:  # the program must not suffer for it
            interruptions.pass_on(error)
            _left_to_program.add(place)
            if not found:
                _note_context(make)
            self.fall_back(_as_fallback(error, found), began)
        if overrun := _overruns.get((place, self._options.timeout)):
            raise TimeoutError(overrun)

    def fall_back(self, fallback: Fallback, began: float | None = None) -> None:
        debug_log.info("fallback (%s): %s", fallback.reason, fallback.text)
        if fallback.reason not in _explained:
            _explained.add(fallback.reason)
            self._say(fallback.text + " The program compiles by itself." * (fallback.reason != "stale"))
        self._count(Counts(misses=1, fallbacks=1, fallback_reasons={fallback.reason: 1}), began)

    def _say_once(self, warning: str) -> None:
        if warning not in _explained:
            _explained.add(warning)
            self._say(warning)

    def _count(self, more: Counts, began: float | None) -> None:
        if began and more.misses:
            more += Counts(seconds_waited=time.monotonic() - began)
        counts.add(more)
        self._on_count(more)

    def _build(self, entry: str, roots: Sequence[Path], kernel: RecordedKernel) -> Counts:
        global _lost
        request, timeout = kernel.request, self._options.timeout
        if self._options.on_miss == "warn":
            self._say(f"{request} was not in the cache.")
        if obstacle := obstacle_to(request):
            if not _pull(kernel, roots, self._say_once):
                raise obstacle
            _provided.add(roots[0] / entry)
            return Counts(misses=1, pulled=1)

        from tlpool.server import client, connection  # a program that only hits needs neither

        try:
            result = client.build(
                kernel, roots, timeout or _NO_DEADLINE, self._options.address, self._say_once
            )
        except connection.ServerLost as error:
            interruptions.pass_on(error)
            _lost = time.monotonic(), str(error)
            raise Fallback("server", str(error)) from None
        if result.status is Status.TIMEOUT and not environment.is_overrun(result.error):
            _overruns[roots[0] / entry, timeout] = f"tlpool stopped compiling {request}. {result.error}"
            return Counts(misses=1, timeouts=1)
        if not result.ok:  # TileLang's own compile then raises TileLang's own error
            cause = headline(result.error).rstrip(".")
            raise Fallback("failed", f"The server could not build a kernel: {cause}.")
        if not any(os.path.isdir(root / entry) for root in roots):
            raise Fallback("failed", "The program cannot see an entry that the server built.")
        _provided.add(roots[0] / entry)
        with contextlib.suppress(Exception):
            sys.stderr.write(result.log)  # TileLang's warnings about the kernel
        if PULL_PHASE in result.seconds:
            return Counts(misses=1, pulled=1)
        return Counts(misses=1, built=1) if result.status is Status.BUILT else Counts(misses=1, shared=1)


def _as_fallback(error: Exception, stale: Path | None) -> Fallback:
    if not isinstance(error, Fallback):
        error = Fallback("error", f"tlpool failed: {headline(explain(error))}")
    if stale and os.path.exists(stale):
        return Fallback("stale", f"{error.text} TileLang loads the stale entry {stale} in its place.")
    return error


def _note_context(make: Callable[[], RecordedKernel]) -> None:
    """TileLang's entry will have no record of it, and `cache push` must not take that for a plain one."""
    try:
        if not (kernel := make()).request.context.is_plain:
            cache = Cache(environment.cache_roots())
            cache.open()
            notes.write(cache, notes.Note(notes.FORMAT_VERSION, kernel.gpu.name, kernel.request))
    except Exception as error:
        interruptions.pass_on(error)


def _is_stale(entry: Path, make: Callable[[], RecordedKernel]) -> bool:
    """Making a request takes as long as loading the kernel, so it is done only for one with headers."""
    try:
        built = build_context.decode((entry / build_context.FILE).read_bytes())
    except OSError:
        return False
    return not built.is_plain and bool(make().request.context.differences(built))


def obstacle_to(request: Request) -> Fallback | None:
    """Why the server will not build this."""
    if request.callbacks:
        return Fallback("callback", f"The server cannot run the program's {request.callbacks[0]}.")
    if not (request.is_poolable or request.kind == "c"):
        return Fallback("backend", "The server builds only with nvcc and the default backend, or for `cpu`.")
    return Fallback("server", _lost[1]) if time.monotonic() < _lost[0] + _REST_SECONDS else None


def _pull(kernel: RecordedKernel, roots: Sequence[Path], warn: Callable[[str], None]) -> bool:
    """In the program itself, for a kernel that the server is not asked for."""
    if (wanted := settings.current()) is None:
        return False
    from tlpool.dispatch.remote_access import shared

    cache = Cache(roots)
    cache.open()
    is_hit = bool(shared(wanted).pull(cache, kernel.gpu.name, [kernel.request], warn))
    debug_log.debug("%s: %s in the remote %s", kernel.request, "hit" if is_hit else "miss", wanted)
    return is_hit
