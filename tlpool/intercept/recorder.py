"""`with tlpool.record(path):`."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

from tlpool.adapter.environment import BUILD_SETTINGS, CACHE_DIR
from tlpool.core import debug_log, recording
from tlpool.core.gpus import Profile
from tlpool.errors import SetupError, errors_named, log
from tlpool.intercept import attach
from tlpool.process.import_hook import Finder
from tlpool.process.session import Journal, Notice, Session
from tlpool.sources import project
from tlpool.wording import counted


@contextlib.contextmanager
def record(path: str | os.PathLike[str], *, replace: bool = False) -> Iterator[None]:
    """Note each kernel that a `with` block asks TileLang for, so that `tlpool warm` can build it elsewhere.

    The kernels of the Python processes that the block starts are noted too. TileLang compiles as usual.

    Args:
        path: The recording, whose name usually ends in `.tlrec`. An existing one is added to.
        replace: Whether the kernels take the place of what the recording held, unless the block raises.

    Raises:
        SetupError: The file is not a recording, the block asked for no kernel, or one could not be noted.
    """
    debug_log.start()
    finder = Finder(("tilelang",), attach.importing)
    with (replacing if replace else appending)(Path(path)) as file, new_session(file, None) as journal:
        with journal.session.entered(), attach.joined(journal.session, finder):
            yield
        for kind, text in journal.unread():
            if kind is Notice.WARNING:
                log.warning(text)
        if fault := journal.fault():
            raise SetupError(fault)


@contextlib.contextmanager
def new_session(
    output: Path | None, profile: Profile | None, folder: Path | None = None, **more: Any
) -> Iterator[Journal]:
    settings = given_settings()
    with tempfile.NamedTemporaryFile(prefix="tlpool-session-", dir=folder) as file:
        yield Journal(
            Session(file.name, str(output.absolute()) if output else None, profile, settings, **more)
        )


def given_settings() -> dict[str, str]:
    given = psutil.Process().environ() | project.handed_over  # as it was before the program changed any
    return {name: given[name] for name in (*BUILD_SETTINGS, CACHE_DIR) if name in given}


@contextlib.contextmanager
def appending(path: Path) -> Iterator[Path]:
    """Refuses a bad file before the program runs, mends a damaged one, and leaves no empty one."""
    file = path.absolute()  # the program may change directory
    writer = recording.RecordingWriter(file)
    lost = writer.prepare()
    try:
        yield file
    finally:
        writer.remove_if_empty()
        if lost and file.exists():
            log.warning(f"{path} was damaged, and had lost {counted(lost, 'kernel')}. {_outlook(writer)}")


@contextlib.contextmanager
def replacing(path: Path, succeeded: Callable[[], bool] = lambda: True) -> Iterator[Path]:
    """Gives a new file to record into, which takes the old one's place at the end.

    A run that failed may have stopped before some kernels, so then both files are kept.
    """
    recording.require_replaceable(path)
    if not path.exists():
        with appending(path) as file:
            yield file
        return
    old = path.resolve()  # a link stays a link
    with errors_named(path):
        descriptor, name = tempfile.mkstemp(recording.SUFFIX, f"{old.stem[:50]}.new-", old.parent)
        os.close(descriptor)
    new, is_complete = Path(name), False
    try:
        with contextlib.suppress(OSError):  # not every file system has modes
            shutil.copymode(old, new)
        yield new
        is_complete = succeeded()
    finally:
        with errors_named(path):
            if not (kernels := recording.RecordingReader(new).unread()):
                new.unlink(missing_ok=True)
                log.warning(f"{path} is left as it was.")
            elif is_complete:
                with new.open("rb") as written:
                    os.fsync(written.fileno())  # or a power cut could lose both
                new.replace(old)
            else:
                log.warning(
                    f"{path} is left as it was, since the run failed. It recorded "
                    f"{counted(len(kernels), 'kernel')} in {new}: move that file over it, or remove it."
                )


def _outlook(writer: recording.RecordingWriter) -> str:
    """Only the number of the lost kernels is known, and not which they were."""
    if still := writer.lost():
        return (
            f"It still lacks {still:,}. Record into it each program that it held, "
            "or remove it and start again."
        )
    return "This run added as many. If it held another program too, record that one again as well."
