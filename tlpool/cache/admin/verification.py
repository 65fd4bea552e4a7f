"""Finding the damage in a cache, and moving it out of TileLang's way."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tlpool.cache.admin import inventory, parallel
from tlpool.cache.store import Cache, CacheError


class Damage(NamedTuple):
    item: inventory.Item
    message: str
    repaired: bool = False


def verify(cache: Cache, items: Sequence[inventory.Item], repair: bool) -> Iterator[Damage]:
    def check(item: inventory.Item, repair: bool = False) -> Damage | None:
        try:
            if (problem := inventory.examine(cache, item)[1]) is None:
                return None
            message = f"damaged {item.location}: {problem}."
            if not repair:
                return Damage(item, message)
            if item.root != cache.root:
                return Damage(item, f"{message} Left alone: only the first root is changed.")
            cache.move_aside(item.location)
        except CacheError as error:  # a failed read is no proof of damage
            return Damage(item, str(error))
        return Damage(item, f"{message} Moved aside.", repaired=True)

    for damage in filter(None, parallel.in_forks(check, items)):
        # Moved here and not in a fork, so that an interrupt leaves no move unreported.
        if confirmed := check(damage.item, repair) if repair else damage:
            yield confirmed
