"""Changes to bytes, to text and to decoded documents. Each returns a copy, and draws only from `chance`."""

import base64
import contextlib
import functools
import json
import re
import zlib
from dataclasses import dataclass
from random import Random
from typing import Any

import msgspec

_LONG = 1 << 18  # enough for work that grows with the square of a text to pass the cap on time
_NUMBERS = [0, 1, -1, 2, 127, 255, 1 << 16, (1 << 31) - 1, (1 << 32) - 1, (1 << 63) - 1, -(1 << 63), 1 << 63]
_FLOATS = [0.0, -1.5, 1e-300, 1e308, float("inf"), float("nan")]
_PATHS = ["", ".", "..", "/", "../outside", "/nowhere/x", "a/../../b", "a//b", "~nobody/x", "x" * 300, ":"]
_PIECES = [*"\0\n /.:=\"'\\{*é٣²\x1b\udcff", "../", "-I", "-include ", "sm_", "9" * 5000]


@dataclass(frozen=True)
class Odd:
    """What no encoder writes, spelled in each format."""

    msgpack: bytes
    json: str


_ODDITIES = [
    Odd(b"\xdd\xff\xff\xff\xff", "[1,"),  # counts and sizes with nothing behind them
    Odd(b"\xdf\xff\xff\xff\xff", '{"a":'),
    Odd(b"\xc6\xff\xff\xff\xff", '"'),
    Odd(b"\xa2\xff\xfe", '"\\ud800"'),  # not UTF-8
    Odd(b"\xcf" + b"\xff" * 8, str(1 << 70)),
    Odd(b"\xd6\xff\0\0\0\0", "9" * 5000),  # a timestamp
    Odd(b"\xd4\x05\0", "1e999"),  # an extension
    Odd(b"\x81\x90\x01", '{"a":1,"a":2}'),  # an array as a key
    Odd(b"\x81\x01\x01", '"\\u0000"'),
    *(Odd(b"\x91" * depth + b"\x01", "[" * depth + "]" * depth) for depth in (100, 600, 950, 20_000)),
    Odd(b"\x81\xa1a" * 400 + b"\x01", '{"a":' * 400 + "1" + "}" * 400),
]
# Each count is within the bytes that follow it, and all of them together are far beyond.
_NESTED_COUNTS = Odd(b"\xdd\0\x04\0\0" * 800 + bytes(1 << 18), "[" * _LONG)


def pick(chance: Random, **weights: float) -> str:
    return chance.choices(list(weights), list(weights.values()))[0]


def of_bytes(chance: Random, data: bytes) -> bytes:
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at, size = _place(chance, len(data)), chance.choice([1, 1, 2, 4, 8, 32, 500])
        match pick(chance, flip=6, cut=1, drop=2, insert=2, copy=2, number=3, zero=1):
            case "flip" if data[at:]:
                new, size = bytes([data[at] ^ 1 << chance.randrange(8)]), 1
            case "cut":
                new, size = b"", len(data)
            case "drop":
                new = b""
            case "copy":
                new, size = data[_place(chance, len(data)) :][:size], 0
            case "number":
                size = chance.choice([1, 4, 8])
                new = (chance.choice(_NUMBERS) % 256**size).to_bytes(size, chance.choice(["little", "big"]))
            case "zero":
                new = bytes(size)
            case _:
                new, size = chance.randbytes(size), 0
        data = data[:at] + new + data[at + size :]
    return data


def of_text(chance: Random, text: str, pieces: list[str] = _PIECES) -> str:
    at, size = _place(chance, len(text)), chance.choice([1, 1, 2, 5, 20])
    match pick(chance, insert=40, replace=20, drop=20, cut=10, digit=20, repeat=3):
        case "insert":
            return text[:at] + chance.choice(pieces) + text[at:]
        case "replace":
            return text[:at] + chance.choice(pieces) + text[at + size :]
        case "drop":
            return text[:at] + text[at + size :]
        case "digit":
            return text[:at] + re.sub(r"\d", str(chance.randrange(10)), text[at:], count=1)
        case "repeat":
            piece = chance.choice([text[at : at + size], chance.choice(pieces)]) or "a"
            return text[:at] + piece * (chance.choice([300, 300, 5000, _LONG]) // len(piece)) + text[at:]
    return text[:at]


def of_value(chance: Random, value: Any) -> Any:
    """Changes one place in a document: most often a leaf, and to a value of its own type."""
    if isinstance(value, dict | list) and value and chance.random() < 0.93:
        places = list(value) if isinstance(value, dict) else range(len(value))
        inner = [value[place] for place in places]
        sizes = [min(len(each), 5) or 1 if isinstance(each, dict | list) else 1 for each in inner]
        changed, (place,) = value.copy(), chance.choices(places, sizes)
        changed[place] = of_value(chance, value[place])
        return changed
    if value is None or chance.random() < 0.3:
        return _any_value(chance)
    match value:
        case bool():
            return not value
        case int():
            return chance.choice([value ^ 1, value // 2, chance.choice(_NUMBERS)])
        case float():
            return chance.choice(_FLOATS)
        case str():
            return chance.choice(_PATHS) if chance.random() < 0.25 else of_text(chance, value)
        case bytes():
            return of_content(chance, value)
        case list() if value:
            at = chance.randrange(len(value))
            return value[:at] + [value[at]] * chance.choice([0, 0, 2, 2, 100]) + value[at + 1 :]
        case list():
            return [_any_value(chance)]
        case dict():
            changed = dict(value)
            name = chance.choice([*value, "new"])
            inner = changed.pop(name) if name in value else chance.choice(["text", _any_value(chance)])
            return changed | ({of_text(chance, str(name)): inner} if chance.random() < 0.6 else {})
    return _any_value(chance)


def of_content(chance: Random, data: bytes) -> bytes:
    """Opens what is deflated, JSON or MessagePack, changes the inside, and closes it again."""
    if chance.random() < 0.85:
        with contextlib.suppress(zlib.error):
            inner = zlib.decompress(data, bufsize=1 << 12) if len(data) < _LONG else b""
            return bomb() if chance.random() < 0.03 else zlib.compress(of_content(chance, inner), 1)
        with contextlib.suppress(ValueError, RecursionError):
            return to_json(of_value(chance, json.loads(data)))
        with contextlib.suppress(ValueError, RecursionError):
            return to_msgpack(of_value(chance, msgspec.msgpack.decode(data, type=dict)))
    return of_bytes(chance, data)


@functools.cache
def bomb() -> bytes:
    """A valid stream of 2 MB that inflates to 2 GiB."""
    deflater, block = zlib.compressobj(), bytes(1 << 20)
    first, later = (deflater.compress(block) + deflater.flush(zlib.Z_FULL_FLUSH) for _ in range(2))
    checksum = (2 << 30) % 65521 << 16 | 1  # the Adler-32 of so many zeros
    return first + later * 2047 + b"\x03\0" + checksum.to_bytes(4, "big")


def to_msgpack(value: Any) -> bytes:
    try:
        return msgspec.msgpack.encode(value, enc_hook=lambda odd: msgspec.Raw(odd.msgpack))
    except UnicodeEncodeError:
        return to_msgpack(_with_raw_text(value))


def to_json(value: Any) -> bytes:
    odd: list[str] = []

    def spell(other: object) -> str:
        if isinstance(other, Odd):
            odd.append(other.json)
            return "<odd>"
        return base64.b64encode(other).decode() if isinstance(other, bytes) else str(other)

    text = json.dumps(value, default=spell, skipkeys=True)
    return re.sub('"<odd>"', lambda _: odd.pop(0), text).encode()


def _with_raw_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {_with_raw_text(name): _with_raw_text(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_raw_text, value))
    if isinstance(value, str) and not value.isascii():
        data = value.encode(errors="surrogatepass")
        return Odd(b"\xdb" + len(data).to_bytes(4, "big") + data, "")
    return value


def _any_value(chance: Random) -> Any:
    plain = [None, True, b"", b"bytes", [], {}, [[]], [1], ["text"], [None], {"a": 1}, {"a": "b"}, "text"]
    kinds = [plain, _NUMBERS, _FLOATS, _PATHS, _ODDITIES, [_NESTED_COUNTS]]
    return chance.choice(chance.choices(kinds, [4, 2, 1, 1, 3, 0.04])[0])


def _place(chance: Random, size: int) -> int:
    """Headers and endings are short, and get more than their share."""
    near = chance.randint(0, min(size, 40))
    return chance.choice([near, size - near, *[chance.randint(0, size)] * 6])
