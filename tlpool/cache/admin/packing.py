"""From a cache to a bundle, and from a bundle to a cache."""

import itertools
import os
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from tlpool.cache import entries, inspection, notes
from tlpool.cache.admin import bundle, inventory, parallel, records
from tlpool.cache.admin.bundle import Needs, Summary
from tlpool.cache.admin.inventory import OWN_FILES, Item, ItemKind
from tlpool.cache.store import Cache, CacheError
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Entry
from tlpool.errors import SetupError


@dataclass
class Transfer:
    """What was packed, unpacked, pushed or pulled."""

    counts: Counter[ItemKind] = field(default_factory=Counter)
    needs: Sequence[Needs] = ()
    left_out: list[str] = field(default_factory=list)  # each with its reason
    present: Counter[ItemKind] = field(default_factory=Counter)  # in the cache already
    differences: Counter[str] = field(default_factory=Counter)  # between build contexts and this machine
    unsuitable: dict[str, str] = field(default_factory=dict)  # in a remote, and not for this machine: why


def pack(cache: Cache, items: Sequence[Item], path: Path) -> Transfer:
    """Of an entry that is in several roots, the first whole copy."""
    keys = {item.key for item in items if item.kind is ItemKind.KERNEL}
    # A release that does not know search logs would refuse the whole bundle.
    kept = [item for item in items if item.kind not in (*inventory.LEFTOVERS, ItemKind.SEARCH)]
    wanted = sorted((i for i in kept if i.kind is not ItemKind.NOTE or i.key in keys), key=lambda i: i.path)

    def prepare(copies: list[Item]) -> tuple[ItemKind, bytes, Needs | None] | str | None:
        reason = None
        for item in copies:
            try:
                entry, problem = inventory.examine(cache, item)
            except CacheError as error:
                reason = str(error)
                continue
            if entry and not (problem := records.obstacle(entry)):
                return item.kind, bundle.compress(entry), _needs(cache, item, entry)
            reason = f"{item.location}: {problem}." if problem else reason
        return reason

    moved = Transfer()
    needs: dict[tuple[str, str, str], Needs] = {}
    by_path = (list(copies) for _, copies in itertools.groupby(wanted, lambda item: item.path))
    with bundle.writing(path) as writer:
        for prepared in parallel.in_threads(prepare, by_path):
            if isinstance(prepared, str):
                moved.left_out.append(prepared)
            elif prepared:
                kind, record, own = prepared
                writer.add(record)
                moved.counts[kind] += 1
                if own:
                    toolchain = own.tilelang, own.platform, str(sorted(own.compilers.items()))
                    needs[toolchain] = _together(needs[toolchain], own) if toolchain in needs else own
        if not moved.counts:
            roots = ", ".join(map(str, cache.roots))
            raise SetupError("\n".join([f"There is nothing to pack in {roots}.", *moved.left_out[:5]]))
        moved.needs = [needs[toolchain] for toolchain in sorted(needs)]
        writer.finish(Summary(tuple(moved.needs)))
    return moved


def unpack(
    cache: Cache, path: Path, here: Callable[[BuildContext], BuildContext], dry_run: bool = False
) -> Transfer:
    """Nothing is written until the last member has been checked. What the cache has stays, unless stale.

    `here` gives this machine's counterpart of an entry's build context.
    """
    inventory.refuse_inner_folder(cache.root)
    with bundle.reading(path) as reader:
        moved, size = Transfer(needs=reader.summary.needs), 0
        skipped: set[str] = set()
        stale_sources: set[bytes] = set()
        try:
            for kind, entry in reader.members():
                if kind is ItemKind.KERNEL and (edited := _compare(entry, here, moved)):
                    moved.left_out.append(f"{entry.path}: {edited}.")
                    stale_sources.add(inspection.source_digest(entry))
                    skipped.add(entry.path)
                elif _has(cache, kind, entry.path) and not _supersedes(cache, kind, entry, here):
                    moved.present[kind] += 1
                    skipped.add(entry.path)
                else:
                    moved.counts[kind] += 1
                    size += sum(map(len, entry.files.values()))
        except CacheError as error:
            raise SetupError(str(error)) from None
        if dry_run or not moved.counts:
            return moved
        _require_space(cache.root, size)
        cache.open_for_writing()

        def publish(member: tuple[ItemKind, Entry]) -> tuple[ItemKind, str] | None:
            kind, entry = member
            try:
                if entry.path in skipped:
                    return None
                if kind is ItemKind.TUNED and inspection.source_digest(entry) in stale_sources:
                    return kind, f"{entry.path}: its winner was built with another header."
                if kind in OWN_FILES:
                    notes.put(cache, entry.path, *entry.files.values())
                else:
                    cache.publish(entry)
            except CacheError as error:
                return kind, f"{entry.path}: {error}"
            return None

        for kind, reason in filter(None, parallel.in_threads(publish, reader.members())):
            moved.counts[kind] -= 1
            moved.left_out.append(reason)
        return moved


def _compare(entry: Entry, here: Callable[[BuildContext], BuildContext], moved: Transfer) -> str | None:
    """Names a header that differs, which would make the code wrong. Other differences are only noted."""
    built = inspection.context(entry)
    wanted = here(built)
    if entries.has_nvcc_in_key(entry):  # the bundle's needs cover that
        wanted = msgspec.structs.replace(wanted, nvcc=None)
    for reason in wanted.differences(built):
        if reason.startswith("header "):
            return reason
        moved.differences[reason] += 1
    return None


def _supersedes(
    cache: Cache, kind: ItemKind, entry: Entry, here: Callable[[BuildContext], BuildContext]
) -> bool:
    """Whether the bundle's copy suits this machine, and the cache's does not."""
    if kind is not ItemKind.KERNEL or not (found := cache.examine(entry.path)):
        return False
    wanted = here(built := inspection.context(entry))
    return bool(wanted.differences(found.context)) and not wanted.differences(built)


def _has(cache: Cache, kind: ItemKind, path: str) -> bool:
    """Whether the copy that would be read is whole."""
    for root in cache.roots:
        if os.path.lexists(root / path):
            return inventory.examine(cache, Item(kind, root, path, 0, 0))[0] is not None
    return False


def _require_space(root: Path, size: int) -> None:
    disk = shutil.disk_usage(next(folder for folder in (root, *root.parents) if os.path.exists(folder)))
    if disk.total and size > disk.free:  # some FUSE file systems report only zeros
        raise SetupError(
            f"The bundle needs {size / 1e6:,.1f} MB in {root}, and {disk.free / 1e6:,.1f} MB are free. "
            "Make room, as with `tlpool cache prune`."
        )


def _needs(cache: Cache, item: Item, entry: Entry) -> Needs | None:
    if item.kind not in (ItemKind.KERNEL, ItemKind.TUNED):
        return None
    compilers = {}
    if item.kind is ItemKind.KERNEL and (note := notes.read(cache, item.key)):
        compilers = note.request.toolchain
    elif entries.has_nvcc_in_key(entry) and (nvcc := inspection.nvcc(entry)):
        compilers = {"nvcc": nvcc}
    mark = inspection.tuned_by_tlpool(entry)
    version, platform, *_ = item.path.split("/")
    gpu = f"{mark.model} (tuned)" if mark else inspection.gpu(entry)
    return Needs(version, platform, compilers, inspection.glibc(entry), (gpu,), 1)


def _together(one: Needs, other: Needs) -> Needs:
    gpus, glibc = tuple(sorted({*one.gpus, *other.gpus})), max(one.glibc, other.glibc)
    return Needs(one.tilelang, one.platform, one.compilers, glibc, gpus, one.entries + other.entries)
