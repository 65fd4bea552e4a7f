"""A recording: the requests that a program made, in a file that many processes append to.

    "tlpool recording 1\\n"   count: u32
    then for each kernel:    mark: 4 bytes   size: u32   CRC-32: u32   a `RecordedKernel` as MessagePack

A writer that is killed leaves part of a record, and the mark finds the next whole one. The count
tells a file that was cut between two records from a complete one. It never falls, so a file that has
lost kernels says so until as many have been recorded into it again.
"""

import contextlib
import fcntl
import os
import re
import stat
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from tlpool.core import gpus
from tlpool.core.gpus import Profile
from tlpool.core.request import Request
from tlpool.errors import SetupError, errors_named

FORMAT_VERSION = 1
SUFFIX = ".tlrec"
MAX_BYTES = 2 << 30

_MAGIC = b"tlpool recording "
_FIRST_LINE = b"%s%d\n" % (_MAGIC, FORMAT_VERSION)
_COUNT = struct.Struct("<I")
_START = len(_FIRST_LINE) + _COUNT.size
_MARK = b"\xf7tl\x01"
_FRAME = struct.Struct("<4sII")
_MAX_BAD_RECORDS = 1000
_ENTRY = re.compile(r"\w[\w.-]*/\w[\w.-]*/kernels/([0-9a-f]{64})")


class RecordedKernel(msgspec.Struct, frozen=True):
    request: Request
    gpu: Profile
    env: dict[str, str] = {}  # TileLang's settings at the time
    tuner: str | None = None  # the configs of one `@autotune` call share this
    cache_dir: str | None = None  # where the program's own code had moved TileLang's cache
    set_by_program: tuple[str, ...] | None = None  # the settings that it was not started with

    def identity(self) -> tuple[str, str, tuple[str, ...]]:
        return self.gpu.name, self.request.key, self.request.callbacks


@dataclass(frozen=True)
class Recorded:
    """A job's kernel that needs no elaborating."""

    source: Path
    kernel: RecordedKernel

    def __str__(self) -> str:
        return f"{self.source.name}:{self.kernel.request}"


def is_recording(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # a look into a pipe would use it up
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) == _MAGIC:
                    return True
    return path.suffix.lower() == SUFFIX


def read(path: Path, wanted: Sequence[Profile] = ()) -> list[RecordedKernel]:
    """Each kernel once. `wanted` picks among the recorded GPU types, and may name no other."""
    kernels, damage = salvage(path, wanted)
    if damage:
        raise SetupError(damage)
    return kernels


def salvage(path: Path, wanted: Sequence[Profile] = ()) -> tuple[list[RecordedKernel], str | None]:
    """As `read`, but a damaged file gives its whole records, and what to tell the user."""
    with errors_named(path), _shared(path) as file:
        count = _read_header(path, file)
        data = _read_rest(path, file)
    records = list(_records(path, data))
    found = [kernel for kernel, _ in records]
    if not found:
        state = "is cut short or damaged, and holds no whole kernel" if count or data else "holds no kernels"
        raise SetupError(f"{path}: the recording {state}. Record it again.")
    damage = None
    if len(found) < count or sum(span.stop - span.start for _, span in records) < len(data):
        share = f": it has {len(found):,} of {count:,}" * (len(found) < count)
        damage = (
            f"{path} is cut short or damaged, so not all of its kernels are known{share}. "
            "Record the program into it again."
        )
    types = _gpu_types(path, [kernel.gpu for kernel in found], wanted)
    kernels: dict[tuple[str, str], RecordedKernel] = {}
    for kernel in found:
        if gpu := types.get(kernel.gpu.name):
            place = gpu.name, kernel.request.key
            if place not in kernels or kernel.request.callbacks:
                kernels[place] = msgspec.structs.replace(kernel, gpu=gpu)
    return list(kernels.values()), damage


class RecordingReader:
    """Follows a file that other processes are still appending to. One thread uses it at a time."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.known: set[object] = set()
        self.whole = 0
        self._read_up_to = _START

    def unread(self) -> list[RecordedKernel]:
        """The whole records that were added since the last call. A file that has shrunk is read anew."""
        with errors_named(self._path), contextlib.suppress(FileNotFoundError), _shared(self._path) as file:
            if os.fstat(file.fileno()).st_size:  # a writer makes the file before it can lock it
                _read_header(self._path, file)
                return self.catch_up(file)
        return []

    def catch_up(self, file: BinaryIO) -> list[RecordedKernel]:
        """As `unread`, for a caller that holds the lock. It leaves the file at its end."""
        if os.fstat(file.fileno()).st_size < self._read_up_to:  # it was cut, or another run has mended it
            self.rewind()
        file.seek(self._read_up_to)
        kernels = [kernel for kernel, _ in _records(self._path, _read_rest(self._path, file))]
        self.known.update(kernel.identity() for kernel in kernels)
        self.whole += len(kernels)
        self._read_up_to = file.tell()
        return kernels

    def rewind(self) -> None:
        self.known.clear()
        self.whole, self._read_up_to = 0, _START


class RecordingWriter:
    """Appends kernels that the file lacks. Threads and processes may share the file, and a writer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._reader = RecordingReader(path)

    def prepare(self) -> int:
        """Make the file, or drop what is not whole from it. Returns how many kernels it has lost."""
        with self._locked() as (file, count):
            data = _read_rest(self._path, file)
            spans = [span for _, span in _records(self._path, data)]
            starts, stops = [*(s.start for s in spans), len(data)], [0, *(s.stop for s in spans)]
            if gaps := [(stop, start) for stop, start in zip(stops, starts, strict=True) if stop < start]:
                # A writer that was killed in mid-record had not counted it yet.
                torn = any(data.startswith(_MARK[:1], at) for at, _ in gaps)
                count = max(count, len(spans) + torn)
                # In this order, the count tells of whatever a kill between the steps would lose.
                _write_count(file, count)
                file.truncate(file.seek(_START + gaps[0][0]))
                file.writelines(data[span] for span in spans if span.start > gaps[0][0])
            return max(count - len(spans), 0)

    def lost(self) -> int:
        """How many of the kernels that the file once had are still to be made up for."""
        with self._locked() as (file, count):
            self._reader.catch_up(file)
            return max(count - self._reader.whole, 0)

    def add(self, kernel: RecordedKernel) -> None:
        with self._locked() as (file, count):
            self._reader.catch_up(file)
            if kernel.identity() not in self._reader.known:
                body = msgspec.msgpack.encode(kernel)
                file.write(_FRAME.pack(_MARK, len(body), zlib.crc32(body)) + body)
                _write_count(file, max(count, self._reader.whole + 1))

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            if self._path.stat().st_size == _START:
                self._path.unlink()

    @contextlib.contextmanager
    def _locked(self) -> Iterator[tuple[BinaryIO, int]]:
        with errors_named(self._path):
            if self._path.exists() and not stat.S_ISREG(self._path.stat().st_mode):
                raise SetupError(f"{self._path}: a recording must be a plain file.")
            with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                try:
                    if not os.fstat(file.fileno()).st_size:
                        self._reader.rewind()
                        file.write(_FIRST_LINE + _COUNT.pack(0))
                        file.seek(0)
                    yield file, _read_header(self._path, file)
                    file.flush()
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


@contextlib.contextmanager
def _shared(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        with contextlib.suppress(OSError):  # a file system with no locks has no writers either
            fcntl.flock(file, fcntl.LOCK_SH)  # or a record that is being written would pass for damage
        try:
            yield file
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough if another thread has forked


def _read_header(path: Path, file: BinaryIO) -> int:
    line = file.readline(64)
    if line == _FIRST_LINE and len(count := file.read(_COUNT.size)) == _COUNT.size:
        return int(_COUNT.unpack(count)[0])
    if _FIRST_LINE.startswith(line):
        raise SetupError(f"{path}: the recording is cut short, and holds no whole kernel. Remove it.")
    if version := re.fullmatch(_MAGIC + rb"(\d+)\n", line):
        raise SetupError(
            f"{path}: recording format {version[1].decode()} needs a newer tlpool. "
            f"This one reads format {FORMAT_VERSION}."
        )
    raise SetupError(f"{path}: the file is not a tlpool recording.")


def _write_count(file: BinaryIO, count: int) -> None:
    file.seek(len(_FIRST_LINE))
    file.write(_COUNT.pack(count))
    file.flush()


def _read_rest(path: Path, file: BinaryIO) -> bytes:
    if os.fstat(file.fileno()).st_size > MAX_BYTES:
        raise SetupError(f"{path}: the recording is larger than the limit of {MAX_BYTES >> 30} GiB.")
    return file.read()


def _records(path: Path, data: bytes) -> Iterator[tuple[RecordedKernel, slice]]:
    """Each whole record, with its place in the data."""
    at = bad = 0
    while 0 <= (at := data.find(_MARK, at)) <= len(data) - _FRAME.size:
        _, size, checksum = _FRAME.unpack_from(data, at)
        body = memoryview(data)[at + _FRAME.size : at + _FRAME.size + size]
        if size and len(body) == size and zlib.crc32(body) == checksum:
            yield _decode(path, body), slice(at, at + _FRAME.size + size)
            at += _FRAME.size + size
        elif (bad := bad + 1) > _MAX_BAD_RECORDS:
            raise SetupError(
                f"{path}: over {_MAX_BAD_RECORDS:,} records are damaged. Remove it, and record it again."
            )
        else:
            at += 1


def _decode(path: Path, body: memoryview) -> RecordedKernel:
    try:
        kernel = msgspec.msgpack.decode(body, type=RecordedKernel)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise SetupError(f"{path}: a record cannot be understood: {error}.") from None
    request = kernel.request
    for key, entry in zip(
        (request.key, *request.aliases), (request.entry, *request.alias_entries), strict=True
    ):
        if not (found := _ENTRY.fullmatch(entry)) or found[1] != key:
            raise SetupError(f"{path}: a record names {entry!r}, which is not its cache entry.")
    return kernel


def _gpu_types(path: Path, recorded: Sequence[Profile], wanted: Sequence[Profile]) -> dict[str, Profile]:
    """The profile to build with, by recorded name. Today's wins, since its labels may have changed."""

    def same(then: Profile, now: Profile) -> bool:
        if then.name == then.arch and now.name == f"{then.arch}a":  # `-g sm_90` means sm_90a
            return True
        return then.arch == now.arch and (then.name == now.name or then.arch in (then.name, now.name))

    held = {profile.name: profile for profile in recorded}
    for profile in wanted:
        if not any(same(then, profile) for then in held.values()):
            raise SetupError(
                f"{path} was recorded for {', '.join(held)}, not {profile.name}. "
                "Leave the GPU out, or record the program again for that type."
            )
    types = {}
    for name, then in held.items():
        if chosen := next((profile for profile in wanted if same(then, profile)), None):
            types[name] = chosen
        elif not wanted or then.kind == "c" or any(_runs_on(then, profile) for profile in wanted):
            types[name] = now if (now := gpus.find(name)) and now.arch == then.arch else then
    return types


def _runs_on(recorded: Profile, card: Profile) -> bool:
    """A kernel that fixes its own target is filed under that architecture, yet the card needs it."""
    bare = recorded.name == recorded.arch and recorded.kind == card.kind == "cuda"
    return bare and gpus.capability(recorded.arch)[0] == gpus.capability(card.arch)[0]
