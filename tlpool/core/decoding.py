"""Decoding bytes that may be damaged, and telling whether what came out is fit to use."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import msgspec

MAX_DEPTH = 64
_PATH_MAX = 4096
_Kind = TypeVar("_Kind")
_SKIM = msgspec.msgpack.Decoder(msgspec.Raw)


def from_msgpack(data: bytes | memoryview, decoder: "msgspec.msgpack.Decoder[_Kind]") -> _Kind:
    """Raises only ValueError."""
    try:
        # msgspec makes room for an array before it reads it, so nested false counts would take gigabytes.
        _SKIM.decode(data)
        return decoder.decode(data)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def is_json(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Whether it has only JSON's types, and is shallow enough for any code to walk."""
    if isinstance(value, dict):
        return all(isinstance(name, str) for name in value) and is_json(list(value.values()), depth)
    if isinstance(value, list):
        return depth > 0 and all(is_json(inner, depth - 1) for inner in value)
    return value is None or isinstance(value, str | int | float)


def are_short(paths: Iterable[str]) -> bool:
    """The system takes no longer path, and resolving one takes time by the square of its length."""
    return all(len(path) < _PATH_MAX for path in paths)


def are_paths(texts: Iterable[str]) -> bool:
    """Whether the system can be given each as a path, an argument or a variable."""
    try:
        return b"\0" not in os.fsencode("".join(texts))
    except UnicodeEncodeError:
        return False
