"""Choosing what to delete from a cache's first root, and deleting it."""

import errno
import os
import shutil
import time
import uuid
from collections.abc import Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from tlpool.cache import entries, notes
from tlpool.cache.admin import inventory, related
from tlpool.cache.admin.inventory import Item, ItemKind
from tlpool.cache.store import STALE_SECONDS, Cache, CacheError

_BUILD_SECONDS = 86400  # a note is written before its build, which needs it and may be far back in a queue

ItemGroup = list[Item]  # what goes together: a kernel's note, then its entry under each of its keys


@dataclass(frozen=True)
class Rules:
    max_age: float | None = None
    max_size: int | None = None
    keep: Set[str] | None = None  # the keys of some sources


def choose(cache: Cache, items: Sequence[Item], rules: Rules) -> list[ItemGroup]:
    """`items` are those of every root."""
    now = time.time()
    own = [item for item in items if item.root == cache.root]
    owner = {alias: note.request.key for note in notes.read_all(cache) for alias in note.request.aliases}
    built = {owner.get(item.key, item.key) for item in items if item.kind is ItemKind.KERNEL}

    chosen: list[ItemGroup] = []
    groups: dict[str, ItemGroup] = {}
    for item in sorted(own, key=lambda item: item.kind is not ItemKind.NOTE):
        age = now - item.written
        if item.kind in inventory.LEFTOVERS:
            chosen += [[item]] * (item.kind is not ItemKind.UNFINISHED or age > STALE_SECONDS)
        elif item.kind is ItemKind.NOTE and item.key not in built:
            chosen += [[item]] * (age > _BUILD_SECONDS)
        elif item.kind in (ItemKind.KERNEL, ItemKind.NOTE):
            groups.setdefault(owner.get(item.key, item.key), []).append(item)
        else:
            groups[item.path] = [item]

    candidates = sorted(groups.values(), key=lambda group: (_written(group), group[-1].path))
    if rules.keep is not None:
        others = related.split(cache, items, rules.keep).others
        candidates = [group for group in candidates if others.issuperset(group)]
        if rules.max_age is None and rules.max_size is None:
            return chosen + candidates
    young: list[ItemGroup] = []
    for group in candidates:
        too_old = rules.max_age is not None and now - _written(group) > rules.max_age
        (chosen if too_old else young).append(group)
    left = _size([own]) - _size(chosen)
    for group in sorted(young, key=lambda group: group[0].kind is not ItemKind.BINARY):  # no hit needs those
        if rules.max_size is None or left <= rules.max_size:
            break
        chosen.append(group)
        left -= _size([group])
    return chosen


def _size(groups: Sequence[ItemGroup]) -> int:
    return sum(item.size for group in groups for item in group)


def remove(group: ItemGroup) -> None:
    """A folder is renamed first, so that TileLang never sees part of it. That needs no free space."""
    place = group[0].location
    try:
        for place in (item.location for item in group):
            # In a shared cache, another user's entry could be renamed and then not emptied.
            if place.is_dir() and not place.is_symlink() and not os.access(place, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        for place in (item.location for item in group):
            if place.is_symlink() or not place.is_dir():
                Path(f"{place}{entries.SIDECAR}").unlink(missing_ok=True)
                place.unlink(missing_ok=True)
                continue
            try:
                hidden = place.rename(place.with_name(inventory.PRUNED + uuid.uuid4().hex))
                shutil.rmtree(hidden)
            except FileNotFoundError:
                pass  # another prune has it
    except OSError as error:
        raise CacheError(f"{place} cannot be removed: {error.strerror}.") from None


def _written(group: ItemGroup) -> float:
    """A note is written again by a mere hit, so it counts only when alone."""
    return max(item.written for item in [item for item in group if item.kind is not ItemKind.NOTE] or group)
