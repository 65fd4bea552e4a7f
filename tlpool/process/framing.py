"""Messages over a stream socket, each behind its length."""

import json
import socket
import struct
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    import asyncio

_LENGTH = struct.Struct("<Q")
_AS_JSON = b"\xc1"  # the one byte that MessagePack never uses


class TooLarge(Exception):
    pass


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
        if data.startswith(_AS_JSON):
            return msgspec.convert(json.loads(data[1:]), self._kind)
        return self._decoder.decode(data)


def frame(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def receive(channel: socket.socket) -> bytes:
    """Raises EOFError when the other end is gone."""
    (size,) = _LENGTH.unpack(_exactly(channel, _LENGTH.size))
    return _exactly(channel, size)


async def receive_async(reader: "asyncio.StreamReader", limit: int | None = None) -> bytes:
    try:
        (size,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
        if limit is not None and size > limit:
            raise TooLarge
        return await reader.readexactly(size)
    except ConnectionError:
        raise EOFError from None


def _exactly(channel: socket.socket, size: int) -> bytes:
    parts = []
    while size:
        try:
            part = channel.recv(size)
        except ConnectionError:
            part = b""
        if not part:
            raise EOFError
        parts.append(part)
        size -= len(part)
    return b"".join(parts)
