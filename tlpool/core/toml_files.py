"""Reading the TOML files that users write."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from tlpool.core import credentials
from tlpool.errors import SetupError

MAX_BYTES = 16 << 20
MAX_KEY_PARTS = 32  # tomllib's time and memory grow with the square of this
MAX_KEYS = 100_000  # tomllib keeps up to 1 KB for each that is new to it
MAX_DOTS = 1_000_000  # in all keys: each makes a table
MAX_DEPTH = 32  # of a value
_OUTER_DEPTH = 8  # room for the tables that a value is in

_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_PART}\.){{{MAX_KEY_PARTS}}}", re.M)
_DOTTED = rf"{_PART}(?:\.{_PART})*+"
_NAME = re.compile(rf"^[ \t]*+\[\[?({_DOTTED})\]\]?[ \t\r]*+(?:#|$)|(?:^|[{{,])({_DOTTED})=", re.M)
# tlpool's other files, by how they start. No TOML starts so.
_OTHER_FILES = {
    rb"tlpool bundle \d": "a bundle of built kernels. `tlpool cache unpack` adds it to a cache",
    rb"tlpool failure \d": "a saved failure. `tlpool repro` repeats it",
    rb"tlpool recording \d": "a recording. `warm`, `check` and `cache` take one, by its file's own name",
    rb'\{\s*"version": \d+,\s*"(seconds|counts)"|job,gpu,|<!doctype html>|<\?xml ': (
        "a report. To write one, put --report before its name"
    ),
}


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        for start, what in _OTHER_FILES.items():
            if re.match(start, data):
                raise SetupError(f"{path} is not a TOML file, but {what}.")
        if len(data) > MAX_BYTES:
            raise SetupError(f"{path}: the file is larger than the limit of {MAX_BYTES >> 20} MiB.")
        _check_keys(path, text := data.decode("utf-8-sig"))
        if nests_deeper(document := tomllib.loads(text), MAX_DEPTH + _OUTER_DEPTH):
            raise SetupError(f"{path}: a value is nested more than {MAX_DEPTH} deep.")
        return document
    except IsADirectoryError:
        raise SetupError(f"{path} is a folder. Name the files in it, as in {path / '*.toml'}.") from None
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        if b"\0" in data and not data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise SetupError(f"{path} is not a TOML file: it holds binary data.") from None
        raise SetupError(f"{path}: the file is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path}: not valid TOML: {error}.{_line_of(error, text)}") from None
    except SetupError:
        raise
    except ValueError:
        raise SetupError(f"{path}: a number has too many digits.") from None
    except RecursionError:
        raise SetupError(f"{path}: values are nested too deeply.") from None


def nests_deeper(value: Any, limit: int) -> bool:
    """Level by level: dotted keys can nest further than Python can recurse."""
    level = [value]
    for _ in range(limit + 1):
        level = [
            inner
            for each in level
            if isinstance(each, dict | list)
            for inner in (each.values() if isinstance(each, dict) else each)
        ]
    return bool(level)


def _check_keys(path: Path, text: str) -> None:
    """Before parsing, which is where the time and the memory would go."""
    if _LONG_KEY.search(text):
        raise SetupError(f"{path}: a dotted key has more than {MAX_KEY_PARTS} parts.")
    seen: set[tuple[str, str | None]] = set()
    header, keys, dots = "", 0, 0
    for found in _NAME.finditer(text):
        header, key = found[1] or header, found[2]
        own = (key or header).count(".")
        dots += own
        if (header, key) not in seen:
            seen.add((header, key))
            keys += own + 1
        if keys > MAX_KEYS:
            raise SetupError(f"{path}: the file has more than {MAX_KEYS:,} different keys and table names.")
        if dots > MAX_DOTS:
            raise SetupError(f"{path}: the file's keys and table names have more than {MAX_DOTS:,} dots.")


def _line_of(error: tomllib.TOMLDecodeError, text: str) -> str:
    """Escaped, so that a pasted no-break space or curly quote can be seen."""
    if not (found := re.search(r"at line (\d+), column \d+\)$", str(error))):
        return ""
    line = text.split("\n")[int(found[1]) - 1].removesuffix("\r")
    return f" The line is {credentials.hidden(line)[:200]!a}."
