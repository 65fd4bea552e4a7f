"""The C and C++ runtimes that an entry's libraries need, and that this machine has.

A library names each symbol version that it needs, such as GLIBC_2.34, and loads where all are defined.
"""

import contextlib
import functools
import subprocess
import sys
import threading
from pathlib import Path

from tlpool.cache import inspection
from tlpool.core.messages import Entry

_FAMILIES = ("GLIBC", "GLIBCXX", "CXXABI")
Level = tuple[tuple[int, ...], ...]  # the newest version of each family

# Those of RHEL 8, 9 and 10. They are in objects' names, so a change here needs a new layout.
LEVELS: tuple[Level, ...] = (
    ((2, 28), (3, 4, 25), (1, 3, 11)),
    ((2, 34), (3, 4, 29), (1, 3, 13)),
    ((2, 39), (3, 4, 33), (1, 3, 15)),
)
_LIBRARIES = ("libc.so", "libc-", "libm.so", "libm-", "ld-", "libstdc++", "libgcc_s")
_LOAD = """
import contextlib, ctypes
with contextlib.suppress(OSError): ctypes.CDLL("libstdc++.so.6")
print(open("/proc/self/maps").read())
"""
_asking = threading.Lock()


def lacking(entry: Entry) -> list[str]:
    """What the entry needs, and this machine does not have."""
    return sorted(needs - provided()) if (needs := inspection.symbol_versions(entry)) else []


def name_for(entry: Entry) -> str:
    """The lowest of this machine's levels at which the entry loads, so that most machines can use it."""
    needs, own = inspection.symbol_versions(entry), _level_of(provided())
    if not needs <= provided():  # it was built elsewhere
        return _name(next((level for level in LEVELS if _covers(level, needs)), _level_of(needs)))
    return _name(next((level for level in _levels_up_to(own) if _covers(level, needs)), own))


def names_here() -> list[str]:
    """Where to look for an entry, likeliest first."""
    return [*map(_name, _levels_up_to(_level_of(provided())))]


def provided() -> frozenset[str]:
    with _asking:  # or each thread would start a Python
        return _provided()


@functools.cache
def _provided() -> frozenset[str]:
    """As a new Python finds them. Loading libstdc++ here could decide which one the caller's torch gets."""
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = [sys.executable, "-I", "-S", "-c", _LOAD]
        mapped = subprocess.check_output(command, errors="replace", timeout=20, stderr=subprocess.DEVNULL)
    paths = {Path(line[line.index("/") :]) for line in mapped.splitlines() if "/" in line}
    found: set[str] = set()
    for path in paths:
        with contextlib.suppress(OSError):
            if path.name.startswith(_LIBRARIES):
                found |= inspection.symbol_versions(Entry("", {"library.so": path.read_bytes()}))
    return frozenset(found)


@functools.cache
def _levels_up_to(own: Level) -> list[Level]:
    return list(dict.fromkeys([LEVELS[0], *(level for level in LEVELS if _is_within(level, own)), own]))


def _covers(level: Level, needs: frozenset[str]) -> bool:
    """No level is sure to have a feature that is named and not numbered, such as GLIBC_ABI_DT_RELR."""
    return _is_within(_level_of(needs), level) and not any("_ABI_" in need for need in needs)


def _is_within(level: Level, other: Level) -> bool:
    return all(ours <= theirs for ours, theirs in zip(level, other, strict=True))


@functools.lru_cache(64)
def _level_of(versions: frozenset[str]) -> Level:
    numbered = [
        (family, tuple(map(int, number.split("."))))
        for family, _, number in (version.partition("_") for version in versions)
        if number[0].isdigit()
    ]
    return tuple(max((n for its, n in numbered if its == family), default=(0,)) for family in _FAMILIES)


@functools.lru_cache(64)
def _name(level: Level) -> str:
    parts = zip(_FAMILIES, level, strict=True)
    return "-".join(family.lower() + ".".join(map(str, number)) for family, number in parts)
