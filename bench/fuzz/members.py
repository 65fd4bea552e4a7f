"""Cache entries as bundles and objects hold them: changing one, sealing it, and using it once published.

The boundary is the entry's library and its pickles. tlpool reads them, and only TileLang loads them.
"""

import contextlib
import hashlib
import json
import zlib
from random import Random
from typing import Any

import msgspec

from bench.fuzz import mutations
from tlpool.cache import entries, inspection, notes
from tlpool.cache.admin import inventory, listing, records
from tlpool.cache.store import Cache
from tlpool.core import differences
from tlpool.core.build_context import BuildContext

_CONTEXT = BuildContext({"scale.h": "1"}, {"postproc": "2"}, {"NVCC_APPEND_FLAGS": "-DA"}, "13.0.88")
_ADDED = {
    "tlpool-context.json": _CONTEXT.encode(),
    "tlpool.json": msgspec.json.encode(inspection.WinnerMark(1, "NVIDIA H100", "a" * 64, "job", "job", 3)),
    "kernel.cubin": b"\x7fELF",
    "kernel.cubin.sha256": b"0" * 64,
    "kernel.py": b"@cute.kernel\ndef main():",
    "manifest.json": b'{"files": {}}',
}


def mutated(chance: Random, member: dict[str, Any]) -> Any:
    files = dict(member["files"])
    name = chance.choice(list(files))
    match mutations.pick(chance, anywhere=25, path=10, content=35, added=15, removed=5, renamed=10):
        case "anywhere":
            return mutations.of_value(chance, member)
        case "path":
            return member | {"path": mutations.of_value(chance, member["path"])}
        case "content":
            files[name] = mutations.of_content(chance, files[name])
        case "added":
            name = chance.choice(list(_ADDED))
            files[name] = mutations.of_content(chance, _ADDED[name])
            if name == "tlpool-context.json" and chance.random() < 0.3:  # a header that is here, and differs
                files[name] = files[name].replace(b"scale.h", b"/proc/self/comm")
        case "removed":
            del files[name]
        case "renamed":
            files[mutations.of_text(chance, name)] = files.pop(name)
    if chance.random() < 0.7:
        files |= _index(files, name)
    return member | {"files": [[*pair] for pair in sorted(files.items())]}


def record(chance: Random, value: Any, is_damaged: bool = False) -> bytes:
    """With `is_damaged`, its MessagePack, its deflated stream or its sizes are changed."""
    layer = mutations.pick(chance, body=60, stream=20, size=20, bomb=0.2) if is_damaged else None
    body = mutations.to_msgpack(value)
    body = mutations.of_bytes(chance, body) if layer == "body" else body
    stored = mutations.bomb() if layer == "bomb" else zlib.compress(body, 1)
    stored = mutations.of_bytes(chance, stored) if layer == "stream" else stored
    sizes = records.SIZES.pack(len(stored), 4 << 20 if layer == "bomb" else len(body))
    return (mutations.of_bytes(chance, sizes) if layer == "size" else sizes) + stored


def use(cache: Cache, kind: inventory.ItemKind, path: str) -> None:
    """What `cache verify`, `cache ls`, `check` and a pool's lookup do with something that was published."""
    entry = inventory.read(cache, inventory.Item(kind, cache.root, path, 0, 0))
    assert entry and not inventory.damage(kind, entry), "a damaged entry was published"
    if kind is inventory.ItemKind.NOTE:
        note = notes.decode(*entry.files.values())
        listing.noted_label(note)
        other = msgspec.structs.replace(note.request, backend="other")
        differences.between(note.request, other, differences.Sides("here", "there"))
    elif kind not in inventory.OWN_FILES and not entries.is_binary(path):
        listing.label(entry)
        inspection.device_binaries(entry)
        _CONTEXT.differences(inspection.context(entry))


def _index(files: dict[str, bytes], changed: str) -> dict[str, bytes]:
    """TileLang's list of hashes, made to fit the files again."""
    listed = {
        name: {"sha256": hashlib.sha256(data).hexdigest(), "size": len(data)} for name, data in files.items()
    }
    with contextlib.suppress(KeyError):
        if changed != "manifest.json" and listed.pop("manifest.json", None):
            return {"manifest.json": json.dumps({"version": 1, "files": listed}).encode()}
        if changed != "metadata.json" and "metadata.json" in files:
            return {
                "metadata.json": json.dumps(json.loads(files["metadata.json"]) | listed[changed]).encode()
            }
    return {}
