"""Putting a winner where a stock `@tilelang.autotune` call looks for it."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tlpool.cache.store import Cache
from tlpool.core.messages import Entry

FORMAT_VERSION = 1
MARK_FILE = "tlpool.json"  # TileLang ignores it


class Mark(msgspec.Struct, frozen=True):
    """Which card and job a tuning result is for, since TileLang's key does not say."""

    version: int
    model: str
    key: str
    job: str = ""  # as text. Early marks lack this and the next
    identity: str = ""


@dataclass(frozen=True)
class Claim:
    """A case's claim to a tuner key."""

    job: str = ""
    identity: str = ""
    fresh: bool = False  # whether it overrides another job's claim from an earlier sweep
    settled: dict[str, Mark] = field(default_factory=dict)  # what its sweep has written, by path


def read_mark(folder: Path) -> Mark | None:
    try:
        return msgspec.json.decode((folder / MARK_FILE).read_bytes(), type=Mark)
    except (OSError, msgspec.DecodeError):
        return None


def publish(cache: Cache, entry: Entry, model: str, key: str, claim: Claim | None = None) -> str:
    """Returns what to tell the user. An older result is replaced, unless it is another model's or job's."""
    claim = claim or Claim()
    folder = cache.root / entry.path
    for root in cache.roots:
        if (theirs := read_mark(root / entry.path)) and theirs.model != model:
            return (
                f"TileLang's tuning result was not written. Its key does not tell {model} from "
                f"{theirs.model}, whose winner is in {root / entry.path}. Give each GPU model its own cache."
            )
    current = next((root / entry.path for root in cache.roots if os.path.isdir(root / entry.path)), None)
    theirs = claim.settled.get(entry.path) or (read_mark(current) if current else None)
    mark = ours = Mark(
        FORMAT_VERSION, model, key, claim.job.encode(errors="backslashreplace").decode(), claim.identity
    )
    another = theirs and theirs.identity not in ("", claim.identity) and not claim.fresh
    if theirs and (another or entry.path in claim.settled):
        if theirs.key != key:
            return (
                "TileLang's tuning result was not written. Its key does not tell this case from "
                f"{theirs.job}, whose winner is another kernel, and this `@autotune` call will load that one "
                f"from {current}. Pass the call its winning config, or make what differs an argument that "
                "the key covers. To replace that winner, tune this case alone with --fresh."
            )
        mark = theirs  # they agree, and it stays the first one's
    try:
        with cache.staging() as staged, cache.staging() as aside:
            cache.fill(staged, Entry(entry.path, {**entry.files, MARK_FILE: msgspec.json.encode(mark)}))
            cache.make_folder(folder.parent)
            if not _same(folder, staged):
                with contextlib.suppress(FileNotFoundError):
                    folder.rename(aside / folder.name)
                staged.rename(folder)
    except OSError as error:
        return f"TileLang's tuning result was not written to {folder}: {error.strerror}."
    claim.settled[entry.path] = ours
    note = "TileLang's tuning result is saved: this `@autotune` call, written this way, now returns at once."
    if current and not (theirs and theirs.key == key):
        whose = f"the winner of {theirs.job}" if theirs and theirs.job else "an earlier winner"
        note += f" It replaces {whose}, for every call that has this tuner key."
    return note


def _same(folder: Path, staged: Path) -> bool:
    """A rerun must not pull a good result from under a reader."""
    try:
        return all(
            (folder / name).read_bytes() == (staged / name).read_bytes() for name in os.listdir(staged)
        )
    except OSError:
        return False
