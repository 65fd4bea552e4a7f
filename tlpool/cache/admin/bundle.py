"""A bundle: parts of a cache in one file.

    "tlpool bundle 1\\n"
    records, as in `records.py`
    the SHA-256 of all that is before it

The records are members in the order of their paths, and last a `Summary`. The order shows a duplicate
with no list of the paths seen.
"""

import contextlib
import hashlib
import os
import re
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec

from tlpool.cache.admin import inventory, records
from tlpool.core.messages import Entry
from tlpool.errors import SetupError, errors_named

FORMAT_VERSION = 1
MAX_BYTES = 64 << 30  # packed or unpacked
MAX_MEMBERS = 1_000_000
MAX_RATIO = 100  # kernels shrink to about a fifth
ANY_RATIO_BYTES = 256 << 20

_MAGIC = b"tlpool bundle "
_FIRST_LINE = b"%s%d\n" % (_MAGIC, FORMAT_VERSION)
_DIGEST_SIZE = 32


class Needs(msgspec.Struct, frozen=True):
    """What a machine must have to use some of a bundle's kernels and tuning results."""

    tilelang: str  # as it names its folder
    platform: str
    compilers: dict[str, str]  # those that are in the keys
    glibc: tuple[int, ...]  # or later
    gpus: tuple[str, ...]
    entries: int


class Summary(msgspec.Struct, frozen=True, tag="summary"):
    needs: tuple[Needs, ...]


def compress(entry: Entry) -> bytes:
    """The record for `Writer.add`. Threads can do this side by side."""
    return records.encode(records.Member.of(entry))


def check_destination(path: Path) -> None:
    """`pack sweep.toml`, with the bundle's name forgotten, must not cost the sweep."""
    with errors_named(path):
        folder = Path(os.path.realpath(path)).parent
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise SetupError(f"The bundle {path} cannot be written. Check that its folder exists.")
        hint = "Name the bundle first: tlpool cache pack kernels.tlpack [SOURCE...]"
        if path.suffix.lower() in (".toml", ".tlrec"):
            raise SetupError(f"{path} is named like a source, and not like a bundle. {hint}")
        if path.exists():
            with path.open("rb") if path.is_file() else contextlib.nullcontext() as file:
                if not file or not _MAGIC.startswith(file.read(len(_MAGIC))):
                    raise SetupError(f"{path} exists and is not a bundle, so it is left alone. {hint}")


class BundleWriter:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file, self._digest = path, file, hashlib.sha256(_FIRST_LINE)
        self._members = self._size = 0
        file.write(_FIRST_LINE)

    def add(self, record: bytes) -> None:
        self._members += 1
        self._append(record)

    def finish(self, summary: Summary) -> None:
        self._append(records.encode(summary))
        self._file.write(self._digest.digest())
        _check_totals(self._path, self._members, self._size, self._file.tell())

    def _append(self, record: bytes) -> None:
        self._size += records.SIZES.unpack_from(record)[1]
        _check_totals(self._path, self._members, self._size, None)
        self._file.write(record)
        self._digest.update(record)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BundleWriter]:
    """The file appears whole or not at all."""
    check_destination(path)
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".tlpool-{uuid.uuid4().hex}.part")
    with errors_named(path):
        try:
            with partial.open("xb") as file:
                yield BundleWriter(path, file)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


class BundleReader:
    """Making one checks the version, the checksum and the limits. Each member is checked as it is read."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._opened = os.fstat(file.fileno())
        self._end = self._opened.st_size - _DIGEST_SIZE
        self._check_first_line()
        _check_totals(path, 0, self._end, None)
        self._check_digest()
        self._members, size, last = -1, 0, None
        for last in self._records():
            self._members, size = self._members + 1, size + last[2]
            _check_totals(path, self._members, size, self._end + _DIGEST_SIZE)
        if last is None or last[2] > records.MAX_PARSED_BYTES:
            self._refuse("it has no summary")
        self.summary = self._decode(last, Summary)

    def members(self) -> Iterator[tuple[inventory.ItemKind, Entry]]:
        previous = ""
        for _, record in zip(range(self._members), self._records(), strict=False):
            member = self._decode(record, records.Member)
            entry = Entry(member.path, dict(member.files))
            if (problem := records.obstacle(entry)) or (kind := inventory.kind_of(entry.path)) is None:
                self._refuse(f"{entry.path!r}: {problem}")
            if entry.path <= previous or len(entry.files) < len(member.files):
                self._refuse(f"{entry.path} is out of order, or it or one of its files comes twice")
            if problem := inventory.damage(kind, entry):
                self._refuse(f"{entry.path}: {problem}")
            previous = entry.path
            yield kind, entry
        self._check_unchanged()

    def _check_first_line(self) -> None:
        line = self._read(0, 64).partition(b"\n")[0]
        if not _FIRST_LINE.startswith(line):
            if version := re.fullmatch(_MAGIC + rb"(\d+)", line):
                raise SetupError(
                    f"{self._path}: bundle format {version[1].decode()} needs another tlpool. "
                    f"This one reads format {FORMAT_VERSION}."
                )
            if not line.startswith(_MAGIC):
                raise SetupError(f"{self._path}: the file is not a bundle from `tlpool cache pack`.")

    def _check_digest(self) -> None:
        digest = hashlib.sha256()
        for at in range(0, self._end, 1 << 20):
            digest.update(self._read(at, min(1 << 20, self._end - at)))
        whole = self._read(0, len(_FIRST_LINE)) == _FIRST_LINE and self._end >= len(_FIRST_LINE)
        if not whole or digest.digest() != self._read(self._end, _DIGEST_SIZE):
            raise SetupError(
                f"{self._path}: the bundle is cut short or damaged: its checksum differs. Copy it again."
            )

    def _records(self) -> Iterator[tuple[int, int, int]]:
        """Each record's offset, stored size and size."""
        at = len(_FIRST_LINE)
        while at < self._end:
            stored, size = records.SIZES.unpack(self._read(at, records.SIZES.size).ljust(records.SIZES.size))
            at += records.SIZES.size
            if size > records.MAX_MEMBER_BYTES:
                self._refuse(f"a member is larger than the limit of {records.MAX_MEMBER_BYTES >> 20} MiB")
            if at + stored > self._end or stored > size + size // 100 + 64:  # deflate's worst is far less
                self._refuse("a record is not of the size that it states")
            yield at, stored, size
            at += stored

    def _decode(self, record: tuple[int, int, int], expected: type[records.Decoded]) -> records.Decoded:
        at, stored, size = record
        try:
            return records.decode(self._read(at, stored), size, expected)
        except records.BadRecord as error:
            self._refuse(str(error))

    def _read(self, at: int, size: int) -> bytes:
        with errors_named(self._path):
            return os.pread(self._file.fileno(), size, at)

    def _check_unchanged(self) -> None:
        """The checksum was that of the file as it was opened, and `cp` writes over a file in place."""
        with errors_named(self._path):
            now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self._opened.st_size, self._opened.st_mtime_ns):
            raise SetupError(
                f"{self._path}: the bundle was overwritten while it was read. "
                "Any entry that was added is whole. Unpack it again."
            ) from None

    def _refuse(self, why: str) -> NoReturn:
        self._check_unchanged()
        raise SetupError(f"{self._path}: the bundle is refused: {why}. Pack it again.") from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BundleReader]:
    with errors_named(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise SetupError(f"{path}: a bundle must be a plain file, since it is checked before it is used.")
        file = path.open("rb")
    with file:
        yield BundleReader(path, file)


def _check_totals(path: Path, members: int, size: int, file_size: int | None) -> None:
    if members > MAX_MEMBERS:
        excess = f"has more than the limit of {MAX_MEMBERS:,} members"
    elif size > MAX_BYTES:
        excess = f"holds more than the limit of {MAX_BYTES >> 30} GiB"
    elif file_size and size > max(ANY_RATIO_BYTES, MAX_RATIO * file_size):
        excess = f"unpacks to more than the limit of {MAX_RATIO} times its size"
    else:
        return
    raise SetupError(f"{path}: the bundle {excess}. Pack fewer sources into each bundle.")
