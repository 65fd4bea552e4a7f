"""What became of the kernels that programs asked for. Each program adds its own, so a hit needs no server."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator

import msgspec

from tlpool.errors import SetupError
from tlpool.server import folder
from tlpool.wording import counted

FORMAT_VERSION = 1
FILE = f"counts-v{FORMAT_VERSION}.json"
_MAX_BYTES = 1 << 16


class Counts(msgspec.Struct, frozen=True):
    version: int = FORMAT_VERSION
    hits: int = 0
    misses: int = 0  # the next five together
    built: int = 0
    shared: int = 0  # built for another that asked first
    pulled: int = 0  # from the remote
    timeouts: int = 0
    fallbacks: int = 0
    fallback_reasons: dict[str, int] = {}
    built_ahead: int = 0
    seconds_waited: float = 0.0

    def __add__(self, other: "Counts") -> "Counts":
        reasons = dict(Counter(self.fallback_reasons) + Counter(other.fallback_reasons))
        numbers = set(self.__struct_fields__) - {"version", "fallback_reasons"}
        sums = {name: round(getattr(self, name) + getattr(other, name), 3) for name in numbers}
        return Counts(fallback_reasons=reasons, **sums)

    def __str__(self) -> str:
        reasons = ", ".join(f"{reason}: {count:,}" for reason, count in self.fallback_reasons.items())
        parts = [
            counted(self.hits, "hit"),
            f"{self.built:,} built",
            f"{self.shared:,} shared",
            *[f"{self.pulled:,} pulled"] * bool(self.pulled),
            counted(self.fallbacks, "fallback") + f" ({reasons})" * bool(reasons),
            *[counted(self.timeouts, "timeout")] * bool(self.timeouts),
            *[f"{self.built_ahead:,} built ahead"] * bool(self.built_ahead),
        ]
        return f"{', '.join(parts)}; waited {self.seconds_waited:.1f} s"


def add(more: Counts) -> None:
    """A count is not worth an error in the program."""
    with contextlib.suppress(OSError, SetupError), _file() as file:
        _write(file, _read(file) + more)


def read(zero: bool = False) -> Counts:
    if not folder.path().exists():
        return Counts()
    with _file() as file:
        counts = _read(file)
        if zero:
            os.ftruncate(file, 0)
    return counts


@contextlib.contextmanager
def _file() -> Iterator[int]:
    with folder.opened(folder.path()) as inside, folder.locked(inside / FILE) as file:
        yield file


def _read(file: int) -> Counts:
    with contextlib.suppress(ValueError):  # it is new, or the disk was full
        return msgspec.json.decode(os.pread(file, _MAX_BYTES, 0), type=Counts)
    return Counts()


def _write(file: int, counts: Counts) -> None:
    # Padded and not cut, so that a kill between two steps cannot damage it.
    os.pwrite(file, msgspec.json.encode(counts).ljust(os.fstat(file).st_size), 0)
