"""Publishing what a worker built."""

import contextlib
from pathlib import Path

from tlpool.cache import entries, inspection, notes
from tlpool.cache.store import Cache, CacheError
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Built, Entry
from tlpool.core.request import Request


def publish(cache: Cache, note: notes.Note, built: Built) -> Path:
    """Returns the kernel's entry, which is then in the cache."""
    kernel = None
    for entry in built.entries:
        if entries.is_binary(entry.path):
            # Only a saving for later compiles, and in a shared cache its folder may be another user's.
            # It has no record of its context, so TileLang would take it for any kernel of this source.
            with contextlib.suppress(CacheError):
                if built.context.is_plain:
                    cache.publish(entry)
        elif entry.path.endswith(f"/{note.request.key}"):
            kernel = cache.publish(inspection.with_context(entry, built.context))
    if kernel is None:
        raise CacheError("TileLang compiled the kernel, but saved no cache entry for it.")
    publish_aliases(cache, note.request, built.context)
    with contextlib.suppress(CacheError):
        notes.write(cache, note)
    return kernel


def publish_aliases(cache: Cache, request: Request, context: BuildContext) -> None:
    for alias in request.alias_entries:
        if not cache.find(alias, context):
            cache.publish(Entry(alias, cache.read(request.entry).files))
