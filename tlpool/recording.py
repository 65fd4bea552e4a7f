"""A recording: the requests that a program made, in a file that many processes append to.

    "tlpool recording 1\\n"   count: u32
    then for each kernel:    mark: 4 bytes   size: u32   CRC-32: u32   a `Kernel` as MessagePack

A writer that is killed leaves part of a record, and the mark finds the next whole one. The count
tells a file that was cut between two records from a complete one.
"""

import contextlib
import fcntl
import logging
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

from tlpool import gpus
from tlpool.errors import SetupError, errors_named
from tlpool.gpus import Profile
from tlpool.request import Request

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

log = logging.getLogger("tlpool")


class Kernel(msgspec.Struct, frozen=True):
    request: Request
    gpu: Profile
    env: dict[str, str] = {}  # TileLang's settings at the time
    tuner: str | None = None  # the configs of one `@autotune` call share this

    def identity(self) -> tuple[str, str, tuple[str, ...]]:
        return self.gpu.name, self.request.key, self.request.callbacks


@dataclass(frozen=True)
class Recorded:
    """A job's kernel that needs no elaborating."""

    source: Path
    kernel: Kernel

    def __str__(self) -> str:
        return f"{self.source.name}:{self.kernel.request}"


def is_recording(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():  # a look into a pipe would use it up
            with path.open("rb") as file:
                if file.read(len(_MAGIC)) == _MAGIC:
                    return True
    return path.suffix.lower() == SUFFIX


def read(path: Path, wanted: Sequence[Profile] = (), *, whole: bool = False) -> list[Kernel]:
    """Each kernel once. `wanted` picks among the recorded GPU types, and may name no other."""
    with errors_named(path), path.open("rb") as file:
        count = _read_header(path, file)
        data = _read_rest(path, file)
    found, used = [], 0
    for kernel, size in _records(path, data):
        found.append(kernel)
        used += size
    if not found:
        state = "is cut short or damaged, and holds no whole kernel" if count or data else "holds no kernels"
        raise SetupError(f"{path}: the recording {state}. Record it again.")
    if len(found) < count or used < len(data):
        if whole:
            raise SetupError(
                f"{path} is cut short or damaged, so not all of its kernels are known. Record it again."
            )
        log.warning(
            f"{path} is cut short or damaged. Using its {len(found):,} whole records; "
            "record the program again to add what was lost."
        )
    types = _gpu_types(path, [kernel.gpu for kernel in found], wanted)
    kernels: dict[tuple[str, str], Kernel] = {}
    for kernel in found:
        if gpu := types.get(kernel.gpu.name):
            place = gpu.name, kernel.request.key
            if place not in kernels or kernel.request.callbacks:
                kernels[place] = msgspec.structs.replace(kernel, gpu=gpu)
    return list(kernels.values())


class Writer:
    """Appends kernels that the file lacks. Threads and processes may share the file, and a writer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: set[object] = set()
        self._read_up_to = _START

    def prepare(self) -> None:
        """Make the file, or check that it is a recording which can take more."""
        with self._locked():
            pass

    def add(self, kernel: Kernel) -> None:
        with self._locked() as (file, count):
            file.seek(self._read_up_to)
            others = _read_rest(self._path, file)
            self._known.update(other.identity() for other, _ in _records(self._path, others))
            if kernel.identity() not in self._known:
                body = msgspec.msgpack.encode(kernel)
                file.seek(0, os.SEEK_END)
                file.write(_FRAME.pack(_MARK, len(body), zlib.crc32(body)) + body)
                file.seek(len(_FIRST_LINE))
                file.write(_COUNT.pack(min(count + 1, 2**32 - 1)))
                self._known.add(kernel.identity())
            self._read_up_to = file.seek(0, os.SEEK_END)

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
                        self._known, self._read_up_to = set(), _START
                        file.write(_FIRST_LINE + _COUNT.pack(0))
                        file.seek(0)
                    yield file, _read_header(self._path, file)
                    file.flush()
                finally:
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


def _read_rest(path: Path, file: BinaryIO) -> bytes:
    if os.fstat(file.fileno()).st_size > MAX_BYTES:
        raise SetupError(f"{path}: the recording is larger than the limit of {MAX_BYTES >> 30} GiB.")
    return file.read()


def _records(path: Path, data: bytes) -> Iterator[tuple[Kernel, int]]:
    """Each whole record, with the bytes that it takes."""
    at = bad = 0
    while 0 <= (at := data.find(_MARK, at)) <= len(data) - _FRAME.size:
        _, size, checksum = _FRAME.unpack_from(data, at)
        body = memoryview(data)[at + _FRAME.size : at + _FRAME.size + size]
        if size and len(body) == size and zlib.crc32(body) == checksum:
            yield _decode(path, body), _FRAME.size + size
            at += _FRAME.size + size
        elif (bad := bad + 1) > _MAX_BAD_RECORDS:
            raise SetupError(f"{path}: over {_MAX_BAD_RECORDS:,} records are damaged. Record it again.")
        else:
            at += 1


def _decode(path: Path, body: memoryview) -> Kernel:
    try:
        kernel = msgspec.msgpack.decode(body, type=Kernel)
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
