"""The kernels and tuning results of a cache, by name."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tlpool.cache import inventory, labels, notes
from tlpool.cache.inventory import Item, Kind
from tlpool.cache.store import Cache, CacheError


class Row(NamedTuple):
    item: Item
    kernel: str
    gpu: str


def rows(cache: Cache, items: Sequence[Item]) -> Iterator[Row]:
    noted = {}
    for note in notes.read_all(cache):
        request = note.request
        for key in (request.key, *request.aliases):  # an alias has no note of its own
            noted[key] = labels.spell(request.name, request.params), note.gpu
    for item in items:
        if item.kind is Kind.KERNEL and item.key in noted:
            yield Row(item, *noted[item.key])
        elif item.kind in (Kind.KERNEL, Kind.TUNED):
            try:
                entry = inventory.read(cache, item)
            except CacheError:
                yield Row(item, "(cannot be read)", "?")
                continue
            if entry:
                mark = labels.tuned_by_tlpool(entry)
                name = f"{'tuned ' * (item.kind is Kind.TUNED)}{labels.signature(entry)}"
                yield Row(item, name, mark.model if mark else labels.gpu(entry))
