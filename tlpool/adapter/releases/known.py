"""The releases that tlpool has been checked against. On any other it works in plain mode."""

import functools
import importlib.util
import re
from pathlib import Path

from tlpool.cache import entries

RELEASES = entries.KNOWN_VERSIONS


def release(version: str) -> str | None:
    """The known release of that version, if any. A local label such as `+cu128` makes no other."""
    public = version.partition("+")[0]
    return public if public in RELEASES else None


@functools.cache
def is_between(version: str, first: str | None = None, last: str | None = None) -> bool:
    """An unknown version counts as the newest release that is not after it, or else as the oldest."""
    number = _numbers(version)
    alike = max((known for known in map(_numbers, RELEASES) if known <= number), default=None)
    return (
        _numbers(first or RELEASES[0]) <= (alike or _numbers(RELEASES[0])) <= _numbers(last or RELEASES[-1])
    )


def plain_notice(version: str | None) -> str | None:
    """What to tell the user of an unknown release."""
    if version is None or release(version):
        return None
    return (
        f"tlpool knows TileLang {RELEASES[0]} to {RELEASES[-1]}, and not {version}. It works in plain mode: "
        "TileLang compiles each kernel by itself, which is slower. A newer tlpool may know this release."
    )


def package_folder() -> Path | None:
    """Where TileLang would be imported from."""
    spec = importlib.util.find_spec("tilelang")
    return Path(spec.origin).parent if spec and spec.origin else None


def _numbers(version: str) -> list[int]:
    """A pre-release, such as 0.1.16rc1, comes before its release."""
    public = version.partition("+")[0]
    return [*map(int, re.findall(r"\d+", public)[:3]), 0 if re.search(r"\d\.?(a|b|rc|dev)", public) else 1]
