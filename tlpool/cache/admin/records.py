"""The records of a bundle or a remote object.

    stored size: u32   size: u32   MessagePack, deflated

Sizes that come first let a bomb be refused before it is inflated. A member is a cache path and plain
files: the format has no way to state a link or a mode.
"""

import re
import struct
import zlib
from pathlib import Path
from typing import Annotated, Self, TypeVar

import msgspec

from tlpool.cache import entries
from tlpool.cache.admin import inventory
from tlpool.core.messages import Entry

MAX_MEMBER_BYTES = 256 << 20
MAX_FILES = 64  # in a member
MAX_PARSED_BYTES = 16 << 20  # parsing can take many times a text's size
SIZES = struct.Struct("<II")

_FILE_NAME = re.compile(r"\w[\w.+-]{0,199}", re.ASCII)

Decoded = TypeVar("Decoded", bound=msgspec.Struct)


class BadRecord(Exception):
    """Says what is wrong with it."""


class Member(msgspec.Struct, frozen=True, tag="member", forbid_unknown_fields=True):
    path: Annotated[str, msgspec.Meta(max_length=400)]
    files: Annotated[list[tuple[str, bytes]], msgspec.Meta(max_length=MAX_FILES)]

    @classmethod
    def of(cls, entry: Entry) -> Self:
        return cls(entry.path, sorted(entry.files.items()))


def obstacle(entry: Entry) -> str | None:
    """Why no member can hold this entry, whole or not."""
    if (kind := inventory.kind_of(entry.path)) is None:
        return "its path is not a place in a cache"
    if len(entry.files) > MAX_FILES:
        return f"it has more than the limit of {MAX_FILES} files"
    lone = f"kernel{Path(entry.path).suffix}"
    if entries.is_lone_file(entry.path) and entry.files.keys() - {lone + entries.SIDECAR} != {lone}:
        return "it is not one file"
    for name, data in entry.files.items():
        if not _FILE_NAME.fullmatch(name):
            return f"{name[:200]!r} is not a plain file name"
        if (kind in inventory.OWN_FILES or name.endswith(".json")) and len(data) > MAX_PARSED_BYTES:
            return f"{name} is larger than the limit of {MAX_PARSED_BYTES >> 20} MiB"
    if len(msgspec.msgpack.encode(Member.of(entry))) > MAX_MEMBER_BYTES:
        return f"it is larger than the limit of {MAX_MEMBER_BYTES >> 20} MiB"
    return None


def encode(record: msgspec.Struct) -> bytes:
    data = msgspec.msgpack.encode(record)
    stored = zlib.compress(data)
    return SIZES.pack(len(stored), len(data)) + stored


def decode(stored: bytes, size: int, expected: type[Decoded]) -> Decoded:
    """Of what follows the sizes. The caller has held `size` against its limit."""
    inflater = zlib.decompressobj()
    try:
        data = inflater.decompress(stored, size + 1)
        if len(data) != size or not inflater.eof or inflater.unused_data:
            raise BadRecord("a record is not of the size that it states")
        return msgspec.msgpack.decode(data, type=expected)
    except (zlib.error, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRecord(f"a record cannot be understood: {str(error)[:200]}") from None
