"""What the cache commands need from outside a cache: the keys of some sources, and this machine's tools."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tlpool.adapter.toolchain import Toolchain, folder_name
from tlpool.cache.admin.bundle import Needs
from tlpool.cache.admin.inventory import Item, ItemKind
from tlpool.cache.store import Cache
from tlpool.commands import check
from tlpool.core import recording
from tlpool.errors import SetupError
from tlpool.sources import job_groups


@dataclass
class SourceKeys:
    keys: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)  # kernels that the cache lacks
    failed: list[str] = field(default_factory=list)  # jobs whose kernels are not known


def wanted(cache: Cache, items: Sequence[Item], sources: check.Sources) -> SourceKeys:
    """A recording's keys count both as they were recorded and as this machine would make them."""
    groups = job_groups.read(sources.paths, sources.gpus)
    kernels = (job.kernel for group in groups for job in group.jobs)
    aliases = {
        k.kernel.request.key: k.kernel.request.aliases for k in kernels if isinstance(k, recording.Recorded)
    }
    held = {item.key for item in items if item.kind is ItemKind.KERNEL}
    found = SourceKeys()
    for each in check.check(groups, cache, sources):
        label = f"{each.label} for {each.gpu}"
        if each.key is None:
            found.failed.append(each.finding.describe(label))
            continue
        keys = {each.key, *aliases.get(each.key, ()), *each.finding.keys}
        found.keys |= keys
        if held.isdisjoint(keys) and each.finding.status != "unbuildable":
            found.missing.append(f"{label} is not in the cache.")
    if held.isdisjoint(found.keys):
        named, roots = (", ".join(map(str, each)) for each in (sources.paths, cache.roots))
        message = (
            f"No kernel of {named} is in {roots}, so nothing was done. "
            "`tlpool check` says why, and `tlpool warm` builds them."
        )
        raise SetupError("\n".join([message, *found.failed[:5]]))
    return found


def to_keep(cache: Cache, items: Sequence[Item], sources: check.Sources) -> SourceKeys:
    """As `wanted`, for deleting the rest: a source that matches must not hide one that does not."""
    for path in filter(recording.is_recording, sources.paths):
        recording.read(path)  # refuses a damaged one
    found = SourceKeys()
    for path in sources.paths:
        own = wanted(cache, items, replace(sources, paths=[path]))
        found.keys |= own.keys
        found.failed += own.failed
    return found


def describe(needs: Needs) -> str:
    parts = [
        f"TileLang {needs.tilelang}",
        *(f"{name} {version}" for name, version in needs.compilers.items()),
    ]
    parts += [needs.platform, *[f"glibc {'.'.join(map(str, needs.glibc))} or later"] * bool(needs.glibc)]
    who = "1 entry" if needs.entries == 1 else f"{needs.entries:,} entries"
    return f"{who} for {', '.join(needs.gpus)} need{'s' * (needs.entries == 1)} {', '.join(parts)}"


def lacks(here: Toolchain, needs: Needs) -> Iterator[str]:
    """What this machine has in place of each thing that is needed."""
    if here.tilelang is None:
        yield "no TileLang"
    elif folder_name(here.tilelang) != needs.tilelang:
        yield f"TileLang {here.tilelang}"
    if needs.compilers.get("nvcc", here.nvcc) != here.nvcc:
        yield f"nvcc {here.nvcc}" if here.nvcc else "no nvcc"
    if needs.platform != f"linux-{here.machine}":
        yield f"linux-{here.machine}"
    if tuple(here.glibc_numbers()) < needs.glibc:
        yield f"glibc {here.glibc}" if here.glibc else "no glibc"
