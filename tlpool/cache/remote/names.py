"""The layout of a remote: an object's name is its entry's path, a variant and a runtime.

tlpool-v1/<TileLang>/<platform>/kernels/<key>/<build context>_<runtime>
tlpool-v1/<TileLang>/<platform>/autotuner/<key>/<device source><all files>_<runtime>
"""

import hashlib
import re
from typing import NamedTuple

import msgspec

from tlpool.cache import entries, inspection
from tlpool.cache.admin import inventory
from tlpool.cache.admin.inventory import ItemKind
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Entry

LAYOUT = "tlpool-v1"
KINDS = (ItemKind.KERNEL, ItemKind.TUNED)
_PLAIN = "plain"
_DIGITS = 32
_NAME = re.compile(
    rf"{LAYOUT}/(.+)/({_PLAIN}|[0-9a-f]{{{_DIGITS}}})_(glibc[\d.]+-glibcxx[\d.]+-cxxabi[\d.]+)", re.ASCII
)


class ObjectName(NamedTuple):
    path: str  # the entry's, in a cache
    variant: str
    runtime: str

    def __str__(self) -> str:
        return f"{LAYOUT}/{self.path}/{self.variant}_{self.runtime}"

    @property
    def kind(self) -> ItemKind:
        return ItemKind.TUNED if entries.is_tuned(self.path) else ItemKind.KERNEL

    @property
    def key(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def source_mark(self) -> str:
        """Of a tuning result."""
        return self.variant[: _DIGITS // 2]

    @property
    def is_plain(self) -> bool:
        return self.variant == _PLAIN


def parse(text: str) -> ObjectName | None:
    """None for what is not tlpool's, which no command touches."""
    found = _NAME.fullmatch(text)
    return ObjectName(*found.groups()) if found and inventory.kind_of(found[1]) in KINDS else None


def variant_for(context: BuildContext) -> str:
    return _PLAIN if context == BuildContext() else context.digest()[:_DIGITS]


def source_mark(entry: Entry) -> str:
    """Equal for a tuning result and its winner, so that a listing tells which results a source needs."""
    return inspection.source_digest(entry).hex()[: _DIGITS // 2]


def variant_of(entry: Entry) -> str:
    """A key can have many tuning results, from other cards and other days, and none replaces another."""
    if entries.is_tuned(entry.path):
        files = hashlib.sha256(msgspec.msgpack.encode(sorted(entry.files.items())))
        return source_mark(entry) + files.hexdigest()[: _DIGITS // 2]
    built = inspection.context(entry)
    nvcc = None if entries.has_nvcc_in_key(entry) else built.nvcc or inspection.nvcc(entry)
    return variant_for(msgspec.structs.replace(built, nvcc=nvcc))
