"""What happens to a kernel that a watched program asks for: it is recorded, checked, or built."""

import contextlib
import os
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import msgspec

from tlpool.adapter import context, environment, kernel_files
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.cache.lookup import Lookup
from tlpool.cache.store import Cache
from tlpool.core import debug_log, gpus, headers, recording, source_files
from tlpool.core.request import Request
from tlpool.errors import log
from tlpool.intercept import interruptions, live
from tlpool.process.session import Live, Notice, Session
from tlpool.results import headline
from tlpool.server.counts import Counts
from tlpool.server.counts import add as add_to_totals

if TYPE_CHECKING:
    from tlpool.adapter.own_search import TakenCall

_STOP_SECONDS = 30

sessions: list[Session] = []
inherited: list[Session] = []  # those of them that have a launcher
_writers: dict[tuple[str, Path], recording.RecordingWriter] = {}  # by journal and file


def on_request(make: Callable[[], Request], tuner: str | None, is_loaded: bool = True) -> None:
    if all(each.is_optional for each in sessions):
        return
    try:
        request = make()
        debug_log.debug("the program asks for %s", request)
        for each in sessions:
            if each.output:
                _record(request, tuner, each, Path(each.output))
        if is_loaded and _is_checking():
            finding = Lookup(Cache(environment.cache_roots())).of(request)
            if finding.status != "hit":
                stop(Notice.MISS, finding.describe(str(request)))
        tell(Notice.ASKED, request.key)
    except Exception as error:  # the program must not suffer for it
        interruptions.pass_on(error)
        tell(Notice.ERROR, f"A kernel could not be noted: {explain(error)}")


def on_lookup(entries: Sequence[str], make: Callable[[], Request]) -> None:
    """TileLang is about to look for the first of these entries. The others are its aliases."""
    if policy := _live_policy():
        policy.provide(entries, lambda: _as_asked(make()))


def on_bypass(text: str, kind: Notice | None) -> None:
    """The program is about to compile. `kind` is what that means for a recording on a real GPU."""
    if is_rehearsal():
        kind = Notice.ERROR
    elif _is_checking() or simulated():
        stop(Notice.MISS if _is_checking() else Notice.FATAL, text)
    if kind:
        tell(kind, text)
        if policy := _live_policy():
            policy.fall_back(live.Fallback("bypass", "TileLang's cache is turned off, or bypassed."))


def is_searching() -> bool:
    return is_building() and bool((given := options()) and given.trials)


def search(call: "TakenCall") -> None:
    from tlpool.intercept import searching

    given = options()
    assert given is not None
    try:
        warn(searching.search(call, given, _as_asked, _add_count))
    except Exception as error:  # the program must not suffer for it
        interruptions.pass_on(error)
        cause = error.text if isinstance(error, live.Fallback) else headline(explain(error))
        then = "Its winner is not saved" if call.result else "TileLang tries every config"
        warn(f"The guided search of {call.name} failed: {cause.rstrip('.')}. {then}.")


def is_building() -> bool:
    return bool(options()) and not _is_checking()


def options() -> Live | None:
    """Those of the innermost `run` or `enable`. Under a simulated GPU nothing is compiled."""
    return None if simulated() else next((each.live for each in reversed(sessions) if each.live), None)


def is_recording() -> bool:
    return any(each.output for each in sessions)


def is_rehearsal() -> bool:
    return any(each.is_rehearsal for each in sessions) and not _is_checking()


def simulated() -> gpus.Profile | None:
    return next((each.profile for each in sessions if each.profile), None)


def answering() -> gpus.Profile | None:
    """The profile that answers questions about the GPU."""
    return given.gpu if (given := options()) else simulated()


def tell(kind: Notice, text: str) -> None:
    for each in sessions:
        each.tell(kind, text)


def warn(text: str) -> None:
    """Through the launcher, which drops what another process has said already, or else here."""
    if not any([each.tell(Notice.WARNING, text) for each in inherited]):  # noqa: C419  (tell every one)
        log.warning(text)


def stop(kind: Notice, text: str) -> NoReturn:
    """End the program. An exception would not: autotuners and servers catch them all."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if any([each.tell(kind, text) for each in inherited]):  # noqa: C419  (tell every one)
        time.sleep(_STOP_SECONDS)  # the launcher finds the program's other processes through this one
    else:
        os.write(2, f"tlpool: {text}\n".encode(errors="backslashreplace"))
    os._exit(1)


def _is_checking() -> bool:
    return any(each.is_check for each in sessions)


def _live_policy() -> live.LivePolicy | None:
    return live.LivePolicy(given, warn, _tell_count) if (given := options()) else None


def _add_count(more: Counts) -> None:
    add_to_totals(more)
    _tell_count(more)


def _tell_count(counts: Counts) -> None:
    tell(Notice.COUNT, f"{uuid.uuid4().hex} {msgspec.json.encode(counts).decode()}")


def _as_asked(request: Request) -> recording.RecordedKernel:
    return recording.RecordedKernel(request, _gpu_of(request), environment.build_settings())


def _record(request: Request, tuner: str | None, session: Session, output: Path) -> None:
    writer = _writers.setdefault((session.journal, output), recording.RecordingWriter(output))
    environment.watch_cache(session.settings.get(environment.CACHE_DIR))
    settings, cache_dir = environment.forwarded(), environment.moved_cache()
    own = tuple(
        name for name in environment.BUILD_SETTINGS if settings.get(name) != session.settings.get(name)
    )
    files = source_files.noted(kernel_files.of(request), output)
    if (carried := headers.contents(request.context.headers, context.working_folder())) is None:
        session.tell(
            Notice.WARNING,
            f"The headers of {request.name} pass the limit of {headers.MAX_BYTES >> 20} MiB, "
            "so the recording does not carry them. Install them where it is built.",
        )
    gpu = _gpu_of(request)
    writer.add(recording.RecordedKernel(request, gpu, settings, tuner, cache_dir, own, files, carried or {}))


def _gpu_of(request: Request) -> gpus.Profile:
    """The card's type if the kernel is for it, else the kernel's bare architecture."""
    card = answering() or environment.card_in_use()
    if card and card.arch == request.arch:
        return card
    return gpus.exact("cpu" if request.kind in ("c", "llvm") else request.arch)
