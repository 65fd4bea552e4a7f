"""Entries in a remote. Whatever comes out is whole, signed if it must be, and loads on this machine."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from tlpool.cache import entries, inspection, notes
from tlpool.cache.admin import inventory
from tlpool.cache.remote import names, objects, runtimes
from tlpool.cache.remote.bucket import Bucket, RemoteError
from tlpool.cache.remote.names import ObjectName
from tlpool.cache.remote.objects import ObjectDamaged, ObjectRefused, ObjectUnsigned, Packed
from tlpool.cache.remote.settings import RemoteSettings
from tlpool.cache.store import Cache, CacheError
from tlpool.core import build_context
from tlpool.core.messages import Entry
from tlpool.core.request import Request


class Stored(NamedTuple):
    name: ObjectName
    size: int
    written: float


class RemoteStore:
    """Each method raises RemoteError if the remote fails."""

    def __init__(self, settings: RemoteSettings) -> None:
        self.settings = settings
        self.bucket = Bucket(settings)

    def list(self, below: str = "") -> Iterator[Stored]:
        for text, size, written in self.bucket.list(f"{names.LAYOUT}/{below}"):
            if name := names.parse(text):
                yield Stored(name, size, written)

    def read(self, name: ObjectName) -> Packed | None:
        """Whether or not it loads here. Raises ObjectRefused."""
        data = self.bucket.get(str(name), objects.MAX_BYTES)
        return None if data is None else objects.decode(name, data, self.settings.key)

    def find(self, request: Request) -> Packed | None:
        """Raises ObjectRefused if there is only an object that cannot be used."""
        refusal, variant = None, names.variant_for(request.context)
        places = runtimes.names_here()
        deadline = time.monotonic() + self.settings.seconds
        for runtime in places:
            try:
                packed = self.read(ObjectName(request.entry, variant, runtime))
            except ObjectRefused as error:
                packed, refusal = None, error
            if packed and not runtimes.lacking(packed.entry):
                return packed
            if time.monotonic() > deadline:  # a miss takes several requests
                raise RemoteError(self.bucket.too_slow())
        if refusal:
            raise refusal
        return None

    def add(self, packed: Packed, may_be_there: bool = False) -> bool:
        """False if the remote has it. Only a damaged object is replaced, or an unsigned one by a signed one.

        Raises CacheError if no object can hold the entry, and ObjectRefused if another key has signed one.
        """
        entry = packed.entry
        name = ObjectName(entry.path, names.variant_of(entry), runtimes.name_for(entry))
        with contextlib.suppress(ObjectDamaged, ObjectUnsigned):
            if may_be_there and self.read(name):
                return False
        try:
            data = objects.encode(name, packed, self.settings.key)
        except ObjectDamaged as error:
            raise CacheError(f"The entry {entry.path} was not uploaded: {error}.") from None
        if self.bucket.create(str(name), data):
            return True
        with contextlib.suppress(ObjectDamaged, ObjectUnsigned):
            if self.read(name):
                return False
        self.bucket.replace(str(name), data)
        return True


def from_cache(cache: Cache, path: str) -> Packed:
    """A kernel with its note, or a tuning result with its winner's build context. Raises CacheError."""
    entry = Entry(path, {name: data for name, data in cache.read(path).files.items() if name[0] != "."})
    if not entries.is_tuned(path):
        note = notes.read(cache, path.rpartition("/")[2])
        return Packed(entry, note if note and note.request.entry == path else None)
    mark = inspection.tuned_by_tlpool(entry)
    winner = f"{path.rsplit('/', 2)[0]}/kernels/{mark.key}" if mark else ""
    if inventory.kind_of(winner) and (context := cache.context_file(winner)):
        entry = Entry(path, {build_context.FILE: context, **entry.files})
    return Packed(entry)
