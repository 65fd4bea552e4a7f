"""What the cache commands share: reading a cache, and wording what they did."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import typer

from tlpool.cli import display, units
from tlpool.cli.display import say
from tlpool.errors import log

if TYPE_CHECKING:
    from tlpool.cache.admin.inventory import Item, ItemKind
    from tlpool.cache.store import Cache

_MAX_LINES = 20


def scan(cache_dir: str | None) -> tuple["Cache", list["Item"], bool]:
    """The last says whether every folder could be read."""
    from tlpool.cache.admin import inventory
    from tlpool.sources import project

    cache = project.cache(cache_dir)
    items, unreadable = inventory.scan(cache)
    for message in unreadable:
        log.warning(message)
    return cache, items, not unreadable


def table(cache: "Cache", items: Sequence["Item"]) -> None:
    from tlpool.cache.admin import listing

    now, columns = time.time(), 6 + (len({item.root for item in items}) > 1)
    rows = [
        (
            kernel,
            gpu,
            item.tilelang,
            units.size(item.size),
            units.age(now - item.written),
            item.key[:12],
            item.root,
        )[:columns]
        for item, kernel, gpu in listing.rows(cache, sorted(items, key=lambda item: item.written))
    ]
    if rows:
        display.table([("kernel", "GPU", "TileLang", "size", "age", "key", "root")[:columns], *rows])
        print()


def total(items: Iterable["Item"]) -> str:
    items = list(items)
    size = f" ({units.size(sum(item.size for item in items))})" if items else ""
    return tally(Counter(item.kind for item in items)) + size


def tally(counts: Mapping["ItemKind", int]) -> str:
    from tlpool.cache.admin.inventory import ItemKind

    return ", ".join(kind.count(counts[kind]) for kind in ItemKind if counts.get(kind)) or "nothing"


def first(lines: Sequence[str]) -> list[str]:
    more = len(lines) - _MAX_LINES
    return [*lines[:_MAX_LINES], *[f"And {more:,} more."] * (more > 0)]


def exit_with(left_out: Sequence[str], complete: bool = True) -> None:
    """`complete` is what `scan` has said."""
    left_out = [*left_out, *["Whatever is in the folders that cannot be read."] * (not complete)]
    if left_out:
        say("", f"Left out ({len(left_out):,}):", *first(left_out))
        raise typer.Exit(1)
