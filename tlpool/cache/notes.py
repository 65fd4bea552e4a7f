"""What tlpool keeps beside TileLang's entries: each key's request, which `load()` needs, and its usage.

TileLang never reads these files. One that is lost or damaged is written again by the next run.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from tlpool.cache.store import OWN_FOLDER, Cache, CacheError
from tlpool.core import decoding
from tlpool.core.request import Request, Usage

FORMAT_VERSION = 1
FOLDER = f"{OWN_FOLDER}/notes-v{FORMAT_VERSION}"


class Note(msgspec.Struct, frozen=True):
    version: int
    gpu: str
    request: Request
    usage: Usage = Usage()
    unbuildable: dict[str, str] = {}  # the configs of its `@autotune` call that failed: the cause by key


_NOTE = msgspec.msgpack.Decoder(Note)


def decode(data: bytes) -> Note | None:
    """None if it is damaged. Another format's notes belong in another folder."""
    try:
        note = decoding.from_msgpack(data, _NOTE)
    except ValueError:
        return None
    return note if note.version == FORMAT_VERSION and not note.request.flaw() else None


def read(cache: Cache, key: str) -> Note | None:
    for root in cache.roots:
        with contextlib.suppress(OSError):
            if note := decode(cache.retrying((root / FOLDER / key).read_bytes)):
                return note
    return None


def read_all(cache: Cache) -> Iterator[Note]:
    keys: set[str] = set()
    for root in cache.roots:
        with contextlib.suppress(OSError):
            keys.update(os.listdir(root / FOLDER))
    return filter(None, (read(cache, key) for key in sorted(keys)))


def write(cache: Cache, note: Note) -> None:
    try:
        put(cache, f"{FOLDER}/{note.request.key}", msgspec.msgpack.encode(note))
    except UnicodeEncodeError as error:
        raise CacheError(f"The kernel cannot be noted, since {error.object[:200]!a} is not UTF-8.") from None


def write_all(cache: Cache, notes: Iterable[Note]) -> None:
    """Through one staging folder, which costs more than a note does. What cannot be written is left out."""
    with contextlib.suppress(OSError), cache.staging() as folder:
        cache.make_folder(cache.root / FOLDER)
        for note in notes:
            _place(cache, folder, cache.root / FOLDER / note.request.key, msgspec.msgpack.encode(note))


def put(cache: Cache, path: str, data: bytes) -> None:
    """Make one of tlpool's own files appear in one step."""
    file = cache.root / path

    def attempt() -> None:
        cache.make_folder(file.parent)
        with cache.staging() as folder:
            _place(cache, folder, file, data)

    try:
        cache.retrying(attempt)
    except OSError as error:
        raise CacheError(f"The cache {cache.root} cannot be written: {error.strerror}.") from None


def _place(cache: Cache, staging: Path, file: Path, data: bytes) -> None:
    staged = staging / file.name
    staged.write_bytes(data)
    if cache.is_shared():
        staged.chmod(0o644)
    staged.replace(file)
