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
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from tlpool.core.request import Request, split
from tlpool.core.user_files import stamp

MAX_BYTES = 64 << 20  # of one kernel's headers, in a recording or on their way to a worker
NVCC_FLAGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_SEARCH_PATHS = ("CPATH", "CPLUS_INCLUDE_PATH")
_FOLDER_FLAG = r"-I|-isystem|-iquote|-idirafter|--include-path|--system-include"
_FILE_FLAG = r"--pre-include|--?include|-imacros|--options-file|-optf"
_PATH_FLAG = re.compile(rf"(?:({_FOLDER_FLAG})|{_FILE_FLAG})[=,]?(.*)", re.S)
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
    request: Request,
    env: Mapping[str, str],
    cwd: str,
    shipped: Mapping[str, bytes] = provided,
    carried: Mapping[str, bytes] = {},
) -> dict[str, str]:
    """By path. One that the flags give as relative stays so, and then moves with its project.

    A `shipped` file goes before this machine's. One that a recording `carried` stands in for a missing one.
    """
    words = [*request.flags, *(word for name in NVCC_FLAGS for word in split(env.get(name, "")))]
    folders, pending = [], [("", name) for name in _named_in_tir(request)]
    for is_folder, path in _paths_in(words):
        if is_folder:
            folders.append(path)
        else:
            pending.append(("", path))
    folders += search_path()
    found: dict[str, str] = {}
    seen = set(pending)
    while pending:
        beside, name = pending.pop()
        paths = [os.path.join(folder, name) for folder in (beside, *folders)]
        for path, header in _among(paths, cwd, shipped, carried).items():
            found[path] = header.digest
            fresh = {(os.path.dirname(path), each) for each in header.includes} - seen
            seen |= fresh
            pending += fresh
    return dict(sorted(found.items()))


def digest(path: str) -> str | None:
    return header.digest if (header := _read(path, {})) else None


def contents(
    found: Mapping[str, str], cwd: str, carried: Mapping[str, bytes] = {}
) -> dict[str, bytes] | None:
    """The bytes of what `digests` found, or None if they pass the limit. One edited since is left out."""
    files, size = {}, 0
    for path, sha in found.items():
        whole = absolute(path, cwd)
        here = os.path.isfile(whole)
        if (size := size + (stamp(whole)[0] if here else len(carried.get(whole, b"")))) > MAX_BYTES:
            return None
        if (data := _content(whole, sha) if here else carried.get(whole)) is not None:
            files[path] = data
    return files


def absolute(path: str, cwd: str) -> str:
    return os.path.normpath(os.path.join(cwd, path))


def search_path() -> list[str]:
    """The folders that the compiler takes from this process's variables."""
    return [path for name in _SEARCH_PATHS for path in os.environ.get(name, "").split(os.pathsep) if path]


def anchored(flags: Sequence[str], cwd: str, shipped: Mapping[str, bytes] = provided) -> list[str]:
    """The flags with each relative include path made absolute, for a compiler that runs in another folder."""

    def anchor(_flag: str, path: str) -> str:
        whole = os.path.join(cwd, path)
        is_shipped = any(f"{file}/".startswith(f"{os.path.normpath(whole)}/") for file in shipped)
        return whole if is_shipped or os.path.exists(whole) else path

    return with_paths(flags, anchor)


def with_paths(flags: Sequence[str], change: Callable[[str, str], str]) -> list[str]:
    """The flags with each include path changed. `change` is given the flag's name and the path."""

    def changed(flag: str, paths: str) -> str:
        if paths and (whole := change(flag, paths)) != paths:
            return whole
        return ",".join(path and change(flag, path) for path in paths.split(",")) if "," in paths else paths

    result, awaiting = [], None
    for flag in flags:
        word = _PASSED_ON.sub("", flag)
        prefix = flag.removesuffix(word)
        if awaiting and word:
            word, awaiting = changed(awaiting, word), None
        elif named := _PATH_FLAG.fullmatch(word):
            name = word[: named.start(2)]
            word, awaiting = name + changed(name.rstrip("=,"), named[2]), None if named[2] else name
        result.append(prefix + word)
    return result


def _among(
    paths: Sequence[str], cwd: str, shipped: Mapping[str, bytes], carried: Mapping[str, bytes]
) -> dict[str, _Header]:
    """The headers at the places where one name is looked for."""

    def read(files: Mapping[str, bytes]) -> dict[str, _Header]:
        return {_tidy(path, cwd): one for path in paths if (one := _read(os.path.join(cwd, path), files))}

    here = read(shipped)
    if not carried:
        return here
    # A header that has moved to another folder must not be hidden by its old copy.
    is_known = all(absolute(path, cwd) in carried for path in here)
    return {
        path: header
        for path, header in read(carried).items()
        if not here or (is_known and not os.path.isdir(os.path.dirname(absolute(path, cwd))))
    } | here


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


@functools.lru_cache(4096)
def _content(path: str, sha: str) -> bytes | None:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return data if hashlib.sha256(data := file.read()).hexdigest() == sha else None
    return None


@functools.lru_cache(4096)  # a recording's kernels share their headers
def _parse(data: bytes) -> _Header:
    return _Header(hashlib.sha256(data).hexdigest(), tuple(_INCLUDE.findall(os.fsdecode(data))))
