"""`ls`, `verify` and `prune` on a remote. Each raises RemoteError if the remote fails."""

import time
from collections.abc import Iterator, Sequence, Set

from tlpool.cache import inspection
from tlpool.cache.admin import listing, parallel
from tlpool.cache.admin.inventory import ItemKind
from tlpool.cache.admin.pruning import Rules
from tlpool.cache.remote.objects import ObjectRefused, Packed
from tlpool.cache.remote.settings import THREADS
from tlpool.cache.remote.store import RemoteStore, Stored


def read_all(
    remote: RemoteStore, listed: Sequence[Stored]
) -> Iterator[tuple[Stored, Packed | ObjectRefused]]:
    """Without those that have gone since the listing."""

    def read(each: Stored) -> Packed | ObjectRefused | None:
        try:
            return remote.read(each.name)
        except ObjectRefused:
            pass
        try:  # the first copy may have been damaged on its way
            return remote.read(each.name)
        except ObjectRefused as error:
            return error

    for each, found in zip(listed, parallel.in_threads(read, listed, THREADS), strict=True):
        if found is not None:
            yield each, found


def label(found: Packed | ObjectRefused) -> tuple[str, str]:
    """Its kernel and its GPU."""
    if isinstance(found, ObjectRefused):
        return f"({found.state})", "?"
    return listing.noted_label(found.note) if found.note else listing.label(found.entry)


def choose(remote: RemoteStore, listed: Sequence[Stored], rules: Rules) -> list[Stored]:
    """Oldest first."""
    candidates = sorted(listed, key=lambda each: each.written)
    if rules.keep is not None:
        candidates = _unused(remote, candidates, rules.keep)
        if rules.max_age is None and rules.max_size is None:
            return candidates
    chosen, now, left = [], time.time(), sum(each.size for each in listed)
    for each in candidates:
        is_old = rules.max_age is not None and now - each.written > rules.max_age
        if is_old or (rules.max_size is not None and left > rules.max_size):
            chosen.append(each)
            left -= each.size
    return chosen


def remove(remote: RemoteStore, chosen: Sequence[Stored]) -> None:
    for _ in parallel.in_threads(remote.bucket.delete, [str(each.name) for each in chosen], THREADS):
        pass


def _unused(remote: RemoteStore, listed: Sequence[Stored], keys: Set[str]) -> list[Stored]:
    """A tuning result stays unless it names its winner, and that is not among the keys."""
    winners = {}
    for each, found in read_all(remote, [each for each in listed if each.name.kind is ItemKind.TUNED]):
        if isinstance(found, Packed) and (mark := inspection.tuned_by_tlpool(found.entry)) and mark.key:
            winners[each] = mark.key
    kernels = {each: each.name.key for each in listed if each.name.kind is ItemKind.KERNEL}
    unused = {each for each, key in (kernels | winners).items() if key not in keys}
    return [each for each in listed if each in unused]
