"""Ages and sizes, as people type and read them."""

import re

from tlpool.errors import SetupError

_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_WORDS = {"sec": "s", "second": "s", "min": "min", "minute": "min", "hour": "h", "day": "d", "week": "w"}
_AGE_UNITS = _SECONDS | {word + s: _SECONDS[unit] for word, unit in _WORDS.items() for s in ("", "s")}
_SIZE_UNITS = {"b": 1} | {
    letter + ending: base**power
    for power, letter in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def parse_age(flag: str, text: str) -> float:
    """There is no `m`, which could be minutes or months."""
    return _parse(flag, text, _AGE_UNITS, "s, min, h, d or w, as in 30d")


def parse_size(flag: str, text: str) -> int:
    return int(_parse(flag, text, _SIZE_UNITS, "B, kB, MB, GB, TB or KiB to TiB, as in 10GB"))


def age(seconds: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if seconds >= _SECONDS[unit]), "s")
    return f"{max(0, int(seconds // _SECONDS[unit]))} {unit}"


def size(count: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def _parse(flag: str, text: str, units: dict[str, int], hint: str) -> float:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?|\.\d+) ?([a-z]*)", text.strip().lower(), re.ASCII)
    if not found or (found[2] not in units and (found[2] or float(found[1]))):
        raise SetupError(f"{flag} {text!r} needs a number and a unit: {hint}.")
    return float(found[1]) * units.get(found[2], 0)
