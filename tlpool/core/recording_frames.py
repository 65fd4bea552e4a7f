"""The bytes of a recording.

    "tlpool recording 2\\n"   count: u32
    then for each record:    "\\xf7tl"   kind: u8   size: u32   CRC-32: u32   a body of MessagePack

A writer that is killed leaves part of a record, and the mark finds the next whole one. The count of
kernels tells a file that was cut between two records from a complete one. It never falls, so a file
that has lost kernels says so until as many have been recorded into it again.

Format 1 has only kernels, in the same frames. So a new first line is all that its migration takes.
"""

import enum
import os
import re
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from tlpool.errors import SetupError

FORMAT_VERSION = 2
MAX_BYTES = 2 << 30
MAGIC = b"tlpool recording "

_FIRST_LINES = [b"%s%d\n" % (MAGIC, version) for version in (1, FORMAT_VERSION)]
_COUNT = struct.Struct("<I")
_MARK = b"\xf7tl"
_FRAME = struct.Struct("<3sBII")
_MAX_BAD_RECORDS = 1000

START = len(_FIRST_LINES[-1]) + _COUNT.size


class RecordKind(enum.IntEnum):
    KERNEL = 1  # a later one of the same identity takes its place
    HEADER = 2  # one content, which kernels name by its SHA-256
    SOURCE_FILES = 3  # of a kernel that was recorded again


class Record(NamedTuple):
    kind: RecordKind
    body: memoryview
    span: slice


def framed(kind: RecordKind, body: bytes) -> bytes:
    return _FRAME.pack(_MARK, kind, len(body), _checksum(kind, body)) + body


def records(path: Path, data: bytes) -> Iterator[Record]:
    """Those that are whole."""
    at = bad = 0
    while 0 <= (at := data.find(_MARK, at)) <= len(data) - _FRAME.size:
        _, kind, size, checksum = _FRAME.unpack_from(data, at)
        body = memoryview(data)[at + _FRAME.size : at + _FRAME.size + size]
        if 0 < kind <= len(RecordKind) and 0 < size == len(body) and _checksum(kind, body) == checksum:
            yield Record(RecordKind(kind), body, slice(at, at + _FRAME.size + size))
            at += _FRAME.size + size
        elif (bad := bad + 1) > _MAX_BAD_RECORDS:
            raise SetupError(
                f"{path}: over {_MAX_BAD_RECORDS:,} records are damaged. Remove it, and record it again."
            )
        else:
            at += 1


def begins_a_kernel(broken: bytes) -> bool:
    mark = _MARK + bytes([RecordKind.KERNEL])
    return mark.startswith(broken[: len(mark)])


def read_count(path: Path, file: BinaryIO) -> int:
    """From the start of the file, which is refused if it is no recording that this tlpool reads."""
    line = file.readline(64)
    if line in _FIRST_LINES and len(count := file.read(_COUNT.size)) == _COUNT.size:
        return int(_COUNT.unpack(count)[0])
    if any(whole.startswith(line) for whole in _FIRST_LINES):
        raise SetupError(f"{path}: the recording is cut short, and holds no whole kernel. Remove it.")
    if version := re.fullmatch(MAGIC + rb"(\d+)\n", line):
        raise SetupError(
            f"{path}: recording format {version[1].decode()} needs a newer tlpool. "
            f"This one reads formats up to {FORMAT_VERSION}."
        )
    raise SetupError(f"{path}: the file is not a tlpool recording.")


def write_count(file: BinaryIO, count: int) -> None:
    """With today's first line."""
    file.seek(0)
    file.write(_FIRST_LINES[-1] + _COUNT.pack(count))
    file.flush()


def read_rest(path: Path, file: BinaryIO) -> bytes:
    if os.fstat(file.fileno()).st_size > MAX_BYTES:
        raise SetupError(f"{path}: the recording is larger than the limit of {MAX_BYTES >> 30} GiB.")
    return file.read()


def _checksum(kind: int, body: bytes | memoryview) -> int:
    return zlib.crc32(body, kind - RecordKind.KERNEL)  # so that a damaged kind does not pass for another
