"""Which tuning results, saved trials, search logs, notes and device binaries go with a set of kernels."""

import contextlib
from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from tlpool.cache import inspection
from tlpool.cache.admin import inventory
from tlpool.cache.admin.inventory import Item, ItemKind
from tlpool.cache.store import Cache, CacheError
from tlpool.core.messages import Entry


class Split(NamedTuple):
    """What is in neither set cannot be told to be theirs or not."""

    theirs: set[Item]
    others: set[Item]


def split(cache: Cache, items: Sequence[Item], keys: Set[str]) -> Split:
    """No key leads from a tuning result or a device binary to its kernel, so their contents must."""
    result = Split(set(), set())
    for item in items:
        if item.kind in (ItemKind.KERNEL, ItemKind.NOTE):
            (result.theirs if item.key in keys else result.others).add(item)

    our_sources, other_sources, binaries = set(), set(), set()
    has_tuned = any(item.kind is ItemKind.TUNED for item in items)
    kernels = [item for item in items if item.kind is ItemKind.KERNEL and (has_tuned or item.key in keys)]
    for item, entry in _readable(cache, kernels):
        if item.key in keys:
            our_sources.add(_source(entry))
            binaries |= inspection.device_binaries(entry)
        else:
            other_sources.add(_source(entry))

    for item, entry in _readable(
        cache, [i for i in items if i.kind in (ItemKind.TUNED, ItemKind.BINARY, *inventory.OF_TUNING)]
    ):
        if item.kind is ItemKind.BINARY:
            ours = not binaries.isdisjoint(inspection.device_binaries(entry))
        elif item.kind in inventory.OF_TUNING:
            if inventory.is_newer(item.path):
                continue
            ours = not keys.isdisjoint(
                inventory.kernels_named(item.kind, entry.files.get(item.key, b"")) or ()
            )
        elif mark := inspection.tuned_by_tlpool(entry):
            if mark.version > inspection.MARK_VERSION:
                continue
            ours = mark.key in keys
        elif not (ours := _source(entry) in our_sources) and _source(entry) not in other_sources:
            continue
        (result.theirs if ours else result.others).add(item)
    return result


def _readable(cache: Cache, items: Sequence[Item]) -> Iterator[tuple[Item, Entry]]:
    for item in items:
        with contextlib.suppress(CacheError):
            if entry := inventory.read(cache, item):
                yield item, entry


def _source(entry: Entry) -> tuple[str, bytes]:
    return entry.path.partition("/")[0], inspection.source_digest(entry)
