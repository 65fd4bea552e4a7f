"""Bundles, through what `tlpool cache unpack` does, into an empty cache."""

import hashlib
import os
import shutil
from pathlib import Path
from random import Random

import msgspec

from bench.fuzz import members, mutations
from bench.fuzz.parser import ACCEPTED, SAMPLES, refusal
from tlpool.adapter import context, toolchain
from tlpool.cache.admin import bundle, packing, records
from tlpool.cache.store import Cache
from tlpool.commands import cache_admin
from tlpool.core.build_context import BuildContext
from tlpool.errors import SetupError

_DOCUMENTED = {
    "not a bundle": "is not a bundle",
    "a newer format": r"needs (another|a newer) tlpool",
    "the checksum differs": "its checksum differs",
    "over a limit": "than the limit of",
    "no summary": "it has no summary",
    "a wrong size": "not of the size that it states",
    "a record cannot be understood": "a record cannot be understood",
    "a bad path or name": "not a place in a cache|not a plain file name|not one file",
    "out of order, or twice": "is out of order",
    "a member is not whole": r"(missing|short|hash|understood|format|entry|of file)\. Pack it again",
}
_FIRST_LINE = b"tlpool bundle 1\n"
_FILE = Path("kernels.tlpack")


class Bundles:
    files = (
        *("cache/admin/bundle.py", "cache/admin/records.py", "cache/admin/packing.py"),
        *("cache/entries.py", "cache/inspection.py"),
    )

    def __init__(self) -> None:
        self._here = toolchain.describe()
        context.counterpart(BuildContext(nvcc="any"))  # which starts nvcc
        paths = [SAMPLES / "v1.tlpack", SAMPLES / "15008c2" / "kernels.tlpack"]
        self.seeds = [path.read_bytes() for path in paths]
        self._members, self._weights = [], []
        for path in paths:
            with bundle.reading(path) as reader:
                self._summary = _plain(reader.summary)
                for _, entry in reader.members():
                    self._members.append(_plain(records.Member.of(entry)))
                    self._weights.append(1 / max(sum(map(len, entry.files.values())), 5000))

    def mutated(self, chance: Random) -> bytes:
        layer = mutations.pick(chance, file=5, sealed=5, order=3, record=15, summary=7, member=65)
        if layer == "file":
            return mutations.of_bytes(chance, self.seeds[0])
        if layer == "sealed":
            return _sealed(mutations.of_bytes(chance, self.seeds[0][:-32]))
        chosen = chance.choices(self._members, self._weights, k=chance.choice([1] * 5 + [2]))
        values = [*sorted(chosen, key=lambda member: member["path"]), self._summary]
        at = chance.randrange(len(chosen))
        if layer == "order":
            values = chance.choices(values, k=chance.randrange(4))
        elif layer == "summary":
            values[-1] = mutations.of_value(chance, values[-1])
        elif layer == "member":
            values[at] = members.mutated(chance, values[at])
        packed = (members.record(chance, each, (layer, n) == ("record", at)) for n, each in enumerate(values))
        return _sealed(_FIRST_LINE + b"".join(packed))

    def feed(self, data: bytes) -> str:
        _FILE.write_bytes(data)
        cache = Cache([Path("cache").absolute()])
        try:
            moved = packing.unpack(cache, _FILE, context.counterpart)
            assert {*os.listdir()} <= {"cache", _FILE.name}, "something was written beside the cache"
            for needs in moved.needs:
                cache_admin.describe(needs)
                list(cache_admin.lacks(self._here, needs))
            with bundle.reading(_FILE) as reader:
                written = [
                    (kind, each.path) for kind, each in reader.members() if (cache.root / each.path).exists()
                ]
            assert len(written) == moved.counts.total(), "what was written is not what was reported"
            for kind, path in written:
                members.use(cache, kind, path)
            if data[-1] < 32:  # one in eight, by its checksum
                assert not packing.unpack(cache, _FILE, context.counterpart).counts, "it is added twice"
        except SetupError as error:
            assert os.listdir() == [_FILE.name], "a bundle that was refused has left something"
            return refusal(error, _DOCUMENTED)
        finally:
            shutil.rmtree(cache.root, ignore_errors=True)
        return ACCEPTED + ", with a member left out" * bool(moved.left_out)


def _plain(record: msgspec.Struct) -> dict:
    return msgspec.msgpack.decode(msgspec.msgpack.encode(record))


def _sealed(data: bytes) -> bytes:
    return data + hashlib.sha256(data).digest()
