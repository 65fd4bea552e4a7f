"""Putting a winner where a stock `@tilelang.autotune` call looks for it."""

import contextlib
import os
from pathlib import Path

import msgspec

from tlpool.cache.store import Cache
from tlpool.messages import Entry

FORMAT_VERSION = 1
MARK_FILE = "tlpool.json"  # TileLang ignores it


class Mark(msgspec.Struct, frozen=True):
    """Which card a tuning result is for, since TileLang's key does not say."""

    version: int
    model: str
    key: str


def read_mark(folder: Path) -> Mark | None:
    try:
        return msgspec.json.decode((folder / MARK_FILE).read_bytes(), type=Mark)
    except (OSError, msgspec.DecodeError):
        return None


def publish(cache: Cache, entry: Entry, model: str, key: str) -> str:
    """Returns what to tell the user. An older result is replaced, unless it is another GPU model's."""
    folder = cache.root / entry.path
    for root in cache.roots:
        if (theirs := read_mark(root / entry.path)) and theirs.model != model:
            return (
                f"TileLang's tuning result was not written. Its key does not tell {model} from "
                f"{theirs.model}, whose winner is in {root / entry.path}. Give each GPU model its own cache."
            )
    mark = msgspec.json.encode(Mark(FORMAT_VERSION, model, key))
    try:
        with cache.staging() as staged, cache.staging() as aside:
            cache.fill(staged, Entry(entry.path, {**entry.files, MARK_FILE: mark}))
            cache.make_folder(folder.parent)
            if not _same(folder, staged):
                with contextlib.suppress(FileNotFoundError):
                    folder.rename(aside / folder.name)
                staged.rename(folder)
    except OSError as error:
        return f"TileLang's tuning result was not written to {folder}: {error.strerror}."
    return "TileLang's tuning result is saved: this `@autotune` call, written this way, now returns at once."


def _same(folder: Path, staged: Path) -> bool:
    """A rerun must not pull a good result from under a reader."""
    try:
        return all(
            (folder / name).read_bytes() == (staged / name).read_bytes() for name in os.listdir(staged)
        )
    except OSError:
        return False
