"""The user's headers that a kernel includes, found by reading text and running no compiler.

Conditions are ignored, so a header that is left out by `#if` counts too. TileLang's and the toolkit's own
are not looked for: their versions stand for them.
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from tlpool.core.request import Request, split
from tlpool.core.user_files import stamp

NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH")
_FOLDER_FLAG = r"-I|-isystem|-iquote|-idirafter|--include-path|--system-include"
_FILE_FLAG = r"--pre-include|--?include|-imacros|--options-file|-optf"
_PATH_FLAG = re.compile(rf"(?:({_FOLDER_FLAG})|{_FILE_FLAG})=?(.*)", re.S)
_PASSED_ON = re.compile(r"^(?:-Xcompiler|--compiler-options|-Wp)[=,]?")
# A macro's text counts, since `#include MACRO` may use it.
_INCLUDE = re.compile(r"""#[ \t]*(?:include(?:_next)?|define[ \t]+\w+)[ \t]*["<]([^">\n]+)[">]""")
_MACRO_FLAG = re.compile(r"""(?:-D)?\w+=["<](.+)[">]""")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"')

provided: dict[str, bytes] = {}  # in a job's process on a cluster: the caller's files


class _Header(NamedTuple):
    digest: str
    includes: tuple[str, ...]


def digests(
    request: Request, env: Mapping[str, str], cwd: str, shipped: Mapping[str, bytes] = provided
) -> dict[str, str]:
    """By path. One that the flags give as relative stays so, and then moves with its project."""
    words = [*request.flags, *(word for name in NVCC_FLAGS for word in split(env.get(name, "")))]
    folders, pending = [], [("", name) for name in _named_in_tir(request)]
    for is_folder, path in _paths_in(words):
        if is_folder:
            folders.append(path)
        else:
            pending.append(("", path))
    folders += (path for name in _SEARCH_PATHS for path in os.environ.get(name, "").split(os.pathsep) if path)
    found: dict[str, str] = {}
    seen = set(pending)
    while pending:
        beside, name = pending.pop()
        for folder in (beside, *folders):
            path = os.path.join(folder, name)
            if header := _read(os.path.join(cwd, path), shipped):
                found[path := _tidy(path, cwd)] = header.digest
                fresh = {(os.path.dirname(path), each) for each in header.includes} - seen
                seen |= fresh
                pending += fresh
    return dict(sorted(found.items()))


def digest(path: str) -> str | None:
    return header.digest if (header := _read(path, {})) else None


def anchored(flags: Sequence[str], cwd: str, shipped: Mapping[str, bytes] = provided) -> list[str]:
    """The flags with each relative include path made absolute, for a compiler that runs in another folder."""

    def anchor(path: str) -> str:
        whole = os.path.join(cwd, path)
        is_shipped = any(f"{file}/".startswith(f"{os.path.normpath(whole)}/") for file in shipped)
        return whole if path and (is_shipped or os.path.exists(whole)) else path

    result = []
    for before, flag in zip(["", *flags], flags, strict=False):
        if (named := _PATH_FLAG.fullmatch(before)) and not named[2]:
            flag = anchor(flag)
        elif named := _PATH_FLAG.fullmatch(flag):
            flag = flag[: named.start(2)] + anchor(named[2])
        result.append(flag)
    return result


def _paths_in(flags: Sequence[str]) -> Iterator[tuple[bool, str]]:
    """Each path that the flags name, and whether it is a folder to search."""
    words = filter(None, (_PASSED_ON.sub("", flag) for flag in flags))
    for word in words:
        if named := _PATH_FLAG.fullmatch(word):
            paths = named[2] or next(words, "")
            yield from ((bool(named[1]), path) for path in dict.fromkeys([paths, *paths.split(",")]) if path)
        elif macro := _MACRO_FLAG.fullmatch(word):
            yield False, macro[1]


def _named_in_tir(request: Request) -> list[str]:
    """What a kernel's prelude or imported source includes."""
    with contextlib.suppress(zlib.error, ValueError):  # a damaged recording is refused when it is built
        if b"include" in (tir := zlib.decompress(request.tir)):
            strings = (text for text in _JSON_STRING.findall(tir.decode()) if "include" in text)
            return [name for text in strings for name in _INCLUDE.findall(json.loads(text, strict=False))]
    return []


def _tidy(path: str, cwd: str) -> str:
    """Without `..`, or headers that include each other would give ever longer paths."""
    short = os.path.normpath(path)
    real = os.path.realpath(os.path.join(cwd, path))
    return short if os.path.realpath(os.path.join(cwd, short)) == real else real


def _read(path: str, shipped: Mapping[str, bytes]) -> _Header | None:
    if (data := shipped.get(os.path.normpath(path))) is not None:
        return _parse(data)
    with contextlib.suppress(OSError):
        if os.path.isfile(path):  # reading a pipe could block for ever
            return _read_file(path, stamp(path))
    return None


@functools.lru_cache(4096)
def _read_file(path: str, _stamp: object) -> _Header:
    with open(path, "rb") as file:
        return _parse(file.read())


def _parse(data: bytes) -> _Header:
    return _Header(hashlib.sha256(data).hexdigest(), tuple(_INCLUDE.findall(os.fsdecode(data))))
