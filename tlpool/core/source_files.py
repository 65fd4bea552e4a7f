"""The Python files that define a recorded kernel, and whether they have changed since."""

import hashlib
import linecache
import os
from collections.abc import Iterable
from pathlib import Path

import msgspec


class SourceFile(msgspec.Struct, frozen=True):
    path: str
    from_recording: str  # relative to the recording's folder, which finds it in another checkout
    digest: str


def noted(paths: Iterable[str], recording: Path) -> tuple[SourceFile, ...]:
    """As TileLang last read them, which may be before an edit. A notebook's cell has no file."""
    return tuple(
        SourceFile(path, os.path.relpath(os.path.realpath(path), _folder_of(recording)), _digest(path))
        for path in sorted(set(map(os.path.abspath, paths)))
        if path.isprintable() and os.path.isfile(path) and os.path.realpath(path).isprintable()
    )


def changed(file: SourceFile, recording: Path) -> str | None:
    """Its path here, if it is here and its text differs."""
    for path in (os.path.normpath(os.path.join(_folder_of(recording), file.from_recording)), file.path):
        if os.path.isfile(path) and os.access(path, os.R_OK):
            linecache.checkcache(path)
            return path if _digest(path) != file.digest else None
    return None


def _folder_of(recording: Path) -> str:
    return os.path.dirname(os.path.realpath(recording))


def _digest(path: str) -> str:
    """Of the text as Python sees it, so line endings do not count."""
    return hashlib.sha256("".join(linecache.getlines(path)).encode(errors="backslashreplace")).hexdigest()
