"""Why two requests have different keys, in words."""

import difflib
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from tlpool.core.request import Request

_FOLDER = re.compile(r"""(?:(?<=-I)|(?<![\w./]))(?:/[^/\s"',:\\]+)+(?=/[^/\s])""")
_MAX_SCRIPT_BYTES = 16 << 20
_MAX_DIFF_LINES = 8
_MAX_WIDTH = 160

UNSEEN = "nothing that a request shows. TILELANG_KERNEL_CACHE_USE_LIB_STAMP, if set, keys on TileLang's build"


class Sides(NamedTuple):
    """What to call the two requests."""

    first: str
    second: str


def between(first: Request, second: Request, sides: Sides) -> list[str]:
    """One item for each part that differs. Only the TIR's has several lines."""
    found = [
        f"{part}: {_clip(ours, theirs)} {sides.first}, {_clip(theirs, ours)} {sides.second}"
        for part, ours, theirs in _parts(first, second)
    ]
    ours, theirs = _script(first), _script(second)
    if ours == theirs or first.tilelang != second.tilelang:  # each version prints TIR in its own way
        return found
    if moved := _moved(ours, theirs):
        return [*found, f"install path: {moved[0]} {sides.first}, {moved[1]} {sides.second}"]
    return [*found, "\n".join([f"TIR (- {sides.second}, + {sides.first}):", *_diff(theirs, ours)])]


class Neighbours:
    """Finds the request most like a given one, among those of the same name."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._by_name: dict[str, list[tuple[Request, frozenset[int]]]] = {}
        for request in requests:
            light = msgspec.structs.replace(request, tir=b"")
            self._by_name.setdefault(request.name, []).append((light, _lines(request)))

    def nearest(self, request: Request) -> Request | None:
        lines = _lines(request)
        scored = [
            ((lines != theirs, request.params != other.params, len(lines ^ theirs)), other)
            for other, theirs in self._by_name.get(request.name, ())
        ]
        best = min((score for score, _ in scored), default=None)
        tied = [other for score, other in scored if score == best]
        return min(
            tied,
            key=lambda other: (len(list(_parts(request, other))), other.script != request.script, other.key),
            default=None,
        )


def _parts(first: Request, second: Request) -> Iterator[tuple[str, str, str]]:
    ours, theirs = _settings(first), _settings(second)
    if first.tilelang != second.tilelang:
        # Which other parts a key has, and how they are spelled, depends on the version.
        ours, theirs = (
            {part: side[part] for part in ("TileLang version", "target")} for side in (ours, theirs)
        )
    elif ours["target"] != theirs["target"]:
        del ours["target options"], theirs["target options"]
    for part in {**ours, **theirs}:
        pair = ours.get(part, "unset"), theirs.get(part, "unset")
        if pair[0] != pair[1]:
            moved = _moved(*pair)
            yield ("install path", *moved) if moved else (part, *pair)


def _settings(request: Request) -> dict[str, str]:
    version, machine, *_ = request.entry.split("/")
    return {
        "TileLang version": version,
        "machine": machine,
        **request.toolchain,
        "target": request.arch,
        "target options": request.target,
        "host target": request.target_host or "unset",
        "execution backend": request.backend,
        "out_idx": _text(request.out_idx if isinstance(request.out_idx, list) else [request.out_idx]),
        "compile flags": _text(request.compile_flags),
        "extra arguments": _text(request.extra_args),
        **{f"pass config {name}": _text(value) for name, value in (request.pass_configs or {}).items()},
    }


def _text(value: Any) -> str:
    return "unset" if value in (None, [None]) else json.dumps(value, default=repr, ensure_ascii=False)


def _script(request: Request) -> str:
    try:
        text = zlib.decompressobj().decompress(request.script, _MAX_SCRIPT_BYTES).decode(errors="replace")
    except zlib.error:
        return ""
    return text.replace("\\\\/", "/")  # a string of several lines is printed as JSON within a string


def _lines(request: Request) -> frozenset[int]:
    return frozenset(map(hash, _FOLDER.sub("", _script(request)).splitlines()))


def _moved(ours: str, theirs: str) -> tuple[str, str] | None:
    """The first folder that differs, if the texts differ in nothing but folders."""
    if _FOLDER.sub("", ours) != _FOLDER.sub("", theirs):
        return None
    pairs = zip(_FOLDER.findall(ours), _FOLDER.findall(theirs), strict=False)
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def _diff(old: str, new: str) -> list[str]:
    before, after = ([line.strip() for line in text.splitlines()] for text in (old, new))
    lines = []
    for tag, start, end, new_start, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            removed, added = before[start:end], after[new_start:new_end]
            for one, other in zip(
                [*removed, *[""] * len(added)], [*added, *[""] * len(removed)], strict=True
            ):
                lines += [f"  - {_clip(one, other)}"] * bool(one) + [f"  + {_clip(other, one)}"] * bool(other)
    more = len(lines) - _MAX_DIFF_LINES
    return lines[:_MAX_DIFF_LINES] + [f"  and {more} more lines"] * (more > 0)


def _clip(text: str, other: str) -> str:
    """A long text is cut to the stretch where it first departs from the other."""
    if len(text) <= _MAX_WIDTH:
        return text
    same = next((at for at, (a, b) in enumerate(zip(text, other, strict=False)) if a != b), len(other))
    start = max(0, same - _MAX_WIDTH // 3)
    return "..." * (start > 0) + text[start : start + _MAX_WIDTH] + "..." * (start + _MAX_WIDTH < len(text))
