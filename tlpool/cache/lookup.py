"""Whether TileLang would find a request in a cache, and if not, why. Nothing is written."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from tlpool.cache import notes
from tlpool.cache.store import Cache, CacheError
from tlpool.core import differences
from tlpool.core.request import Request

_SIDES = differences.Sides("asked for", "in the cache")
_STALE = "TileLang would load a binary that may not match this program. `tlpool warm` rebuilds it."
_READ_ONLY = (
    "TileLang makes the folder {} before it reads a cache, and may not write there. "
    "Run `tlpool warm` as the cache's owner."
)
_ALIAS_MISSING = (
    "The kernel's key depends on the order of the program's calls, and the cache has only one of its keys. "
    "`tlpool warm` adds the other."
)


@dataclass(frozen=True)
class Finding:
    status: Literal["hit", "miss", "stale", "damaged", "failed", "unbuildable"]
    reasons: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()  # all that were looked up, if the request has several or is known by another

    def describe(self, label: str) -> str:
        lines = [line for reason in self.reasons for line in reason.splitlines()]
        return "\n    ".join([f"{self.status} {label}", *lines])


class Lookup:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache

    def of(self, request: Request) -> Finding:
        return self._entry(request.entry, request) or self._miss(request)

    def in_any_order(self, request: Request) -> Finding:
        """A hit only if the request's other keys are, too."""
        finding = self.of(request)
        for alias in request.alias_entries:
            if finding.status == "hit":
                finding = self._entry(alias, request) or Finding("miss", (_ALIAS_MISSING,))
        return replace(finding, keys=(request.key, *request.aliases))

    def without_key(self, request: Request) -> Finding:
        """For a request whose key is not known: an entry that differs from it in nothing is its own."""
        nearest = self._built.nearest(request)
        if nearest and not differences.between(request, nearest, _SIDES):
            return self.in_any_order(msgspec.structs.replace(nearest, context=request.context))
        return self._miss(request)

    def _entry(self, entry: str, request: Request) -> Finding | None:
        try:
            found = self._cache.examine(entry)
        except CacheError as error:
            return Finding("damaged", (str(error),))
        if found is None:
            return None
        if found.damage:
            return Finding("damaged", (f"{found.path}: {found.damage}. `tlpool warm` rebuilds it.",))
        if folder := self._cache.missing_folder(entry):
            return Finding("damaged", (_READ_ONLY.format(folder),))
        if reasons := request.context.differences(found.context):
            return Finding("stale", (_STALE, *reasons))
        return Finding("hit")

    def _miss(self, request: Request) -> Finding:
        nearest = self._built.nearest(request)
        if nearest is None:
            roots = ", ".join(map(str, self._cache.roots))
            return Finding("miss", (f"tlpool has built no kernel named {request.name} in {roots}.",))
        reasons = differences.between(request, nearest, _SIDES) or [differences.UNSEEN]
        return Finding(
            "miss", (f"The nearest entry that tlpool built is {nearest}. It differs in:", *reasons)
        )

    @functools.cached_property
    def _built(self) -> differences.Neighbours:
        # A note is written before its build, which may have failed.
        return differences.Neighbours(
            note.request
            for note in notes.read_all(self._cache)
            if any((root / note.request.entry).exists() for root in self._cache.roots)
        )
