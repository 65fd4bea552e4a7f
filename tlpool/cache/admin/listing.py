"""The kernels and tuning results of a cache, by name."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tlpool.cache import entries, inspection, notes
from tlpool.cache.admin import parallel
from tlpool.cache.admin.inventory import Item, ItemKind
from tlpool.cache.store import Cache
from tlpool.core.messages import Entry
from tlpool.core.request import signature


class ListedItem(NamedTuple):
    item: Item
    kernel: str
    gpu: str


def rows(cache: Cache, items: Sequence[Item]) -> Iterator[ListedItem]:
    noted = {}
    for note in notes.read_all(cache):
        kernel, gpu = noted[note.request.key] = noted_label(note)
        for alias in note.request.aliases:  # one has no note of its own, unless it was also asked for
            noted.setdefault(alias, (f"{kernel}, second key", gpu))

    def label_of(item: Item) -> tuple[str, str]:
        return noted[item.key] if item.kind is ItemKind.KERNEL and item.key in noted else _read_label(item)

    listed = [item for item in items if item.kind in (ItemKind.KERNEL, ItemKind.TUNED)]
    for item, found in zip(listed, parallel.in_forks(label_of, listed), strict=True):
        yield ListedItem(item, *found)


def noted_label(note: notes.Note) -> tuple[str, str]:
    return signature(note.request.name, note.request.params), note.gpu


def label(entry: Entry) -> tuple[str, str]:
    """Its kernel and its GPU."""
    mark = inspection.tuned_by_tlpool(entry)
    name = f"{'tuned ' * entries.is_tuned(entry.path)}{inspection.signature(entry)}"
    if mark and mark.tried:
        name += f", best of {mark.tried:,} tried"
    return name, mark.model if mark else inspection.gpu(entry)


def _read_label(item: Item) -> tuple[str, str]:
    try:
        return label(_telling_part(item))
    except OSError:
        return "(cannot be read)", "?"


def _telling_part(item: Item) -> Entry:
    """Reading whole entries, and through pathlib, would double the time of a listing."""
    files = {}
    with os.scandir(f"{item.root}/{item.path}") as found:
        for file in found:
            if inspection.tells(file.name) and file.is_file():
                with open(file.path, "rb", buffering=0) as opened:
                    files[file.name] = opened.readall()
    return Entry(item.path, files)
