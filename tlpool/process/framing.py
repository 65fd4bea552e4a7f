"""Messages over a stream socket, each behind its length."""

import json
import socket
import struct
from typing import TYPE_CHECKING, Any

import msgspec

from tlpool.core import decoding

if TYPE_CHECKING:
    import asyncio

_LENGTH = struct.Struct("<Q")
_AS_JSON = b"\xc1"  # the one byte that MessagePack never uses
_READ_BYTES = 4 << 20  # `recv` makes room for all that it is asked for


class TooLarge(Exception):
    pass


class BadMessage(ValueError):
    """Says why it cannot be understood."""


def _plain(value: object) -> str:
    if isinstance(value, str):  # TVM hands out its own subclass, but only for long strings
        return "".join(value)
    raise NotImplementedError


_encode = msgspec.msgpack.Encoder(enc_hook=_plain).encode


def encode(message: object) -> bytes:
    try:
        return _encode(message)
    except UnicodeEncodeError:  # a file's name need not be UTF-8, and MessagePack's text must be
        return _AS_JSON + json.dumps(msgspec.to_builtins(message, enc_hook=_plain)).encode()


class Decoder:
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._decoder = msgspec.msgpack.Decoder(kind)

    def decode(self, data: bytes) -> Any:
        """Raises only BadMessage."""
        try:
            if data.startswith(_AS_JSON):
                return msgspec.convert(json.loads(data[1:], parse_int=_within_64_bits), self._kind)
            return decoding.from_msgpack(data, self._decoder)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise BadMessage(str(error)[:200]) from None


def _within_64_bits(digits: str) -> int:
    """Any other could not be passed on as MessagePack."""
    if not -(1 << 63) <= (number := int(digits)) < 1 << 64:
        raise ValueError("a number is too large")
    return number


def frame(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def receive(channel: socket.socket, limit: int | None = None) -> bytes:
    """Raises EOFError when the other end is gone."""
    return _exactly(channel, _size(_exactly(channel, _LENGTH.size), limit))


async def receive_async(reader: "asyncio.StreamReader", limit: int | None = None) -> bytes:
    try:
        return await reader.readexactly(_size(await reader.readexactly(_LENGTH.size), limit))
    except ConnectionError:
        raise EOFError from None


def _size(length: bytes, limit: int | None) -> int:
    size: int = _LENGTH.unpack(length)[0]
    if limit is not None and size > limit:
        raise TooLarge(f"a message is larger than the limit of {limit >> 20:,} MiB")
    return size


def _exactly(channel: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        try:
            part = channel.recv(min(size, _READ_BYTES))
        except ConnectionError:
            part = b""
        if not part:
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
