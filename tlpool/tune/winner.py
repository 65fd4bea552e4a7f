"""Putting a winner where a stock `@tilelang.autotune` call looks for it."""

import contextlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from tlpool.cache import entries, inspection
from tlpool.cache.store import Cache, CacheError
from tlpool.core.measurement import Exported
from tlpool.core.messages import Entry


@dataclass(frozen=True)
class Claim:
    """A case's claim to a tuner key."""

    job: str = ""
    identity: str = ""
    fresh: bool = False  # whether it overrides another job's claim from an earlier sweep
    settled: dict[str, inspection.WinnerMark] = field(
        default_factory=dict
    )  # what its sweep has written, by path
    tried: int = 0  # how many configs, if that was only a part of the space


def as_stored(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """TileLang stores a config as JSON. None if this one cannot be."""
    try:
        plain: dict[str, Any] = json.loads(json.dumps(config))
    except (TypeError, ValueError):
        return None
    return plain


def publish_all(cache: Cache, exported: Exported, model: str, key: str, claim: Claim) -> str:
    """The result and its aliases."""
    assert exported.entry is not None
    note = publish(cache, exported.entry, model, key, claim)
    for path in exported.aliases:
        publish(cache, Entry(path, exported.entry.files), model, key, claim)
    return note


def publish(cache: Cache, entry: Entry, model: str, key: str, claim: Claim | None = None) -> str:
    """Returns what to tell the user. An older result is replaced, unless it is another model's or job's."""
    claim = claim or Claim()
    for root in cache.roots:
        if (theirs := _mark_in(root / entry.path)) and theirs.model != model:
            return (
                f"TileLang's tuning result was not written. Its key does not tell {model} from "
                f"{theirs.model}, whose winner is in {root / entry.path}. Give each GPU model its own cache."
            )
    current = next((root / entry.path for root in cache.roots if os.path.isdir(root / entry.path)), None)
    theirs = claim.settled.get(entry.path) or (_mark_in(current) if current else None)
    mark = ours = inspection.WinnerMark(
        inspection.MARK_VERSION,
        model,
        key,
        claim.job.encode(errors="backslashreplace").decode(),
        claim.identity,
        claim.tried,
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
        # They agree, and it stays the first one's. It is whole if either is.
        mark = msgspec.structs.replace(theirs, tried=claim.tried and theirs.tried)
    if claim.tried and current and not (theirs and theirs.tried) and not claim.fresh:
        return (
            f"TileLang's tuning result was not written, since {current} has the winner of a whole space. "
            "To replace it, tune this case with --fresh."
        )
    try:
        cache.publish(
            Entry(entry.path, {**entry.files, inspection.MARK_FILE: msgspec.json.encode(mark)}), replace=True
        )
    except CacheError as error:
        return f"TileLang's tuning result was not written. {error}"
    claim.settled[entry.path] = ours
    note = "TileLang's tuning result is saved: this `@autotune` call, written this way, now returns at once."
    if current and not (theirs and theirs.key == key):
        whose = f"the winner of {theirs.job}" if theirs and theirs.job else "an earlier winner"
        note += f" It replaces {whose}, for every call that has this tuner key."
    return note


def _mark_in(folder: Path) -> inspection.WinnerMark | None:
    with contextlib.suppress(OSError):
        return inspection.tuned_by_tlpool(entries.read(folder.parent, folder.name))
    return None
