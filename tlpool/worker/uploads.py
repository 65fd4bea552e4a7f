"""A node's upload of what it has built, with its own credentials."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tlpool.cache import inspection, notes
from tlpool.cache.remote import settings
from tlpool.core.messages import Build, Built, Entry, Upload

if TYPE_CHECKING:
    from tlpool.cache.remote.tier import Remote

_threads = ThreadPoolExecutor(settings.THREADS, "tlpool-upload")


async def upload(command: Build, built: Built) -> Built:
    """Whatever is not marked as uploaded, the caller uploads, and it does the warning."""
    with contextlib.suppress(Exception):
        if await asyncio.wrap_future(_threads.submit(_upload, command, built)):
            return replace(built, uploaded=command.upload)
    return built


def _upload(command: Build, built: Built) -> bool:
    from tlpool.cache.remote.objects import Packed

    request = command.request
    if (remote := _remote(command.upload)) is None:
        return False
    (entry,) = [
        inspection.with_context(each, built.context) for each in built.entries if each.path == request.entry
    ]
    note = notes.Note(notes.FORMAT_VERSION, command.call.environment.profile.name, request, built.usage)
    copies = [Packed(entry, note), *(Packed(Entry(alias, entry.files)) for alias in request.alias_entries)]
    return all(remote.add(each, lambda warning: None) for each in copies)


@functools.lru_cache(16)
def _remote(wanted: Upload) -> "Remote | None":
    """None if this node would write to another store of that name, or sign with another key."""
    from tlpool.cache.remote.tier import Remote

    own = settings.current(wanted.url)
    return Remote(own) if own and not own.read_only and own.fingerprint() == wanted.fingerprint else None
