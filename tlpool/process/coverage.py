"""How much of a program ran under a simulated GPU: what its processes tell, and the sum of it."""

import json
import os
import signal
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import msgspec

PartKind = Literal["test", "test file", "process"]


class Site(msgspec.Struct, frozen=True, array_like=True):
    """What happened, and at which line of the program."""

    what: str
    file: str = ""
    line: int = 0

    def __str__(self) -> str:
        inside = self.file.startswith(os.getcwd() + os.sep)
        place = f"{os.path.relpath(self.file) if inside else self.file}:{self.line}"
        return f"{place}: {self.what}" if self.file else self.what


class PartEvent(msgspec.Struct, frozen=True, tag=True, array_like=True):
    kind: PartKind
    name: str
    state: Literal["expected", "ended", "skipped", "stopped"]
    cause: Site | None = None


class Invention(msgspec.Struct, frozen=True, tag=True, array_like=True):
    site: Site


_UNFINISHED = {
    "test": Site("The test run ended before them."),
    "process": Site("A signal or os._exit() ended the process, or it was still running."),
}


def encode(event: PartEvent | Invention) -> str:
    return json.dumps(msgspec.to_builtins(event))  # msgspec would refuse a name that is not UTF-8


@dataclass
class Coverage:
    ended: dict[PartKind, int] = field(default_factory=lambda: defaultdict(int))
    total: dict[PartKind, int] = field(default_factory=lambda: defaultdict(int))  # without those skipped
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    stops: dict[Site, list[str]] = field(default_factory=lambda: defaultdict(list))  # with their parts
    inventions: list[Site] = field(default_factory=list)

    @classmethod
    def of(cls, texts: Iterable[str], status: int) -> "Coverage":
        """`status` is the command's own, negative for a signal."""
        coverage = cls()
        parts: dict[tuple[PartKind, str], PartEvent] = {}
        for text in texts:
            event = msgspec.convert(json.loads(text), PartEvent | Invention)
            if isinstance(event, Invention):
                coverage.inventions.append(event.site)
            elif (before := parts.get((event.kind, event.name))) is None or _outranks(event, before):
                parts[event.kind, event.name] = event
        for (kind, name), part in parts.items():
            coverage.skipped.update([part.cause.what] if part.cause and part.state == "skipped" else [])
            coverage.total[kind] += part.state != "skipped"
            coverage.ended[kind] += part.state == "ended"
            if part.state in ("expected", "stopped"):
                coverage.stops[part.cause or _UNFINISHED[kind]].append(name)
        if status and not coverage.stops:
            coverage.stops[Site(f"The command {ending(status)}.")].append("the command")
            coverage.ended["process"] = max(coverage.ended["process"] - 1, 0)
        return coverage


@dataclass(frozen=True)
class Rehearsed:
    """One run of a command under `warm`."""

    gpu: str
    coverage: Coverage
    gaps: list[str]  # other reasons why the real run may compile

    @property
    def is_whole(self) -> bool:
        return not self.coverage.stops and not self.gaps


def ending(status: int) -> str:
    return (
        f"exited with status {status}"
        if status >= 0
        else f"died of signal {-status} ({signal.strsignal(-status)})"
    )


def _outranks(event: PartEvent, before: PartEvent) -> bool:
    order = ("expected", "ended", "skipped", "stopped")
    return order.index(event.state) > order.index(before.state)
