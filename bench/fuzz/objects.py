"""A remote's objects, through what `pull`, `ls --remote` and `push` do once they have the bytes.

An input is an object's name, a line break, and the object. It is read with no key, and with one.
"""

import contextlib
import hashlib
import hmac
import shutil
import zlib
from pathlib import Path
from random import Random

import msgspec

from bench.fuzz import members, mutations
from bench.fuzz.parser import ACCEPTED, SAMPLES, refusal
from tlpool.cache import notes
from tlpool.cache.admin import bundle, records
from tlpool.cache.admin.inventory import ItemKind
from tlpool.cache.remote import names, objects, runtimes, upkeep
from tlpool.cache.store import Cache
from tlpool.core.messages import Entry

_DOCUMENTED = {
    "a newer format": "needs a newer tlpool",
    "cut short or altered": "it is cut short or altered",
    "over a limit": "than the limit of",
    "a wrong size": "not of the size that it states",
    "a record cannot be understood": "a record cannot be understood",
    "under another name or context": "under another name|in another context",
    "a bad file name": "not a plain file name",
    "a bad note": "its note cannot be used",
    "the entry is not whole": "(is missing|cut short|recorded .*hash|understood|kind of file)$",
}
_KEY = b"the key"
_FIRST_LINE = b"tlpool object 1\n"
_RECORD_AT = len(_FIRST_LINE) + 64


class Objects:
    files = (
        *("cache/remote/objects.py", "cache/remote/names.py", "cache/remote/runtimes.py"),
        *("cache/admin/records.py", "cache/entries.py", "cache/inspection.py"),
    )

    def __init__(self) -> None:
        folder = SAMPLES / "remote"
        stored = {
            str(file.relative_to(folder)): file.read_bytes() for file in sorted(folder.rglob("*_glibc*"))
        }
        with bundle.reading(SAMPLES / "15008c2" / "kernels.tlpack") as reader:
            for entry in (entry for kind, entry in reader.members() if kind in names.KINDS):
                name = names.ObjectName(entry.path, names.variant_of(entry), runtimes.name_for(entry))
                stored[str(name)] = objects.encode(name, objects.Packed(entry), _KEY)
        self.seeds = [f"{name}\n".encode() + data for name, data in stored.items()]
        bodies = [zlib.decompress(data[_RECORD_AT + records.SIZES.size :]) for data in stored.values()]
        self._records = list(map(msgspec.msgpack.decode, bodies))
        self._weights = [1 / max(len(body), 5000) for body in bodies]
        self._cache = Cache([Path("cache").absolute()])
        self._cache.open()

    def mutated(self, chance: Random) -> bytes:
        layer = mutations.pick(chance, file=10, name=5, record=15, value=15, member=55)
        if layer == "file":
            return mutations.of_bytes(chance, *chance.choices(self.seeds, self._weights))
        (value,) = chance.choices(self._records, self._weights)
        name = value["name"]
        if layer == "name":
            name = mutations.of_text(chance, name)
            value = value | {
                "name": name,
                "entry": value["entry"] | {"path": name.partition("/")[2].rpartition("/")[0]},
            }
        elif layer == "value":
            value = mutations.of_value(chance, value)
        elif layer == "member":
            member = members.mutated(chance, value["entry"])
            with contextlib.suppress(Exception):  # the name is a digest of the entry too
                if chance.random() < 0.8:
                    variant = names.variant_of(Entry(member["path"], dict(member["files"])))
                    name = str(names.parse(name)._replace(variant=variant))
            value = value | {"name": name, "entry": member}
        record = members.record(chance, value, layer == "record")
        signed = chance.choice([bytes(32), chance.randbytes(32), _signature(record)]) + record
        return f"{name}\n".encode(errors="replace") + _FIRST_LINE + hashlib.sha256(signed).digest() + signed

    def feed(self, data: bytes) -> str:
        text, _, data = data.partition(b"\n")
        if not (name := names.parse(text.decode(errors="replace"))):
            return "passed over: not an object's name"
        try:
            packed = objects.decode(name, data, b"")
        except objects.ObjectRefused as error:
            return refusal(error, _DOCUMENTED)
        if data[_RECORD_AT - 32 : _RECORD_AT] != _signature(data[_RECORD_AT:]):
            with contextlib.suppress(objects.ObjectRefused):
                objects.decode(name, data, _KEY)
                raise AssertionError("an object that the key has not signed is accepted")
            self._use(name, packed)
            return f"{ACCEPTED} with no key, and refused with one"
        self._use(name, objects.decode(name, data, _KEY))
        return ACCEPTED

    def _use(self, name: names.ObjectName, packed: objects.Packed) -> None:
        upkeep.label(packed)
        runtimes.lacking(packed.entry)
        assert names.parse(str(name._replace(runtime=runtimes.name_for(packed.entry)))), "it cannot be pushed"
        try:
            self._cache.publish(packed.entry)
            members.use(self._cache, name.kind, name.path)
        finally:
            shutil.rmtree(self._cache.root / name.path, ignore_errors=True)
        if packed.note:
            notes.write(self._cache, packed.note)
            members.use(self._cache, ItemKind.NOTE, f"{notes.FOLDER}/{name.key}")


def _signature(record: bytes) -> bytes:
    return hmac.digest(_KEY, record, "sha256")
