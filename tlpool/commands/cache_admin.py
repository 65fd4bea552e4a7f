"""What the cache commands need from outside a cache: the keys of some sources, and this machine's tools."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec import structs

from tlpool.adapter import context, toolchain
from tlpool.adapter.toolchain import Toolchain, folder_name
from tlpool.cache import notes
from tlpool.cache.admin import related
from tlpool.cache.admin.bundle import Needs
from tlpool.cache.admin.inventory import Item, ItemKind
from tlpool.cache.remote.transfer import WantedKernel
from tlpool.cache.store import Cache
from tlpool.commands import check
from tlpool.core import recording
from tlpool.core.gpus import Profile
from tlpool.dispatch.executor import JobGroup
from tlpool.errors import SetupError
from tlpool.results import headline
from tlpool.sources import job_groups


@dataclass
class SourceKeys:
    keys: set[str] = field(default_factory=set)
    missing: list[str] = field(default_factory=list)  # kernels that the cache lacks
    failed: list[str] = field(default_factory=list)  # jobs whose kernels are not known
    stale: set[str] = field(default_factory=set)  # the keys whose entries are of another build context


@dataclass
class SourceRequests:
    gpus: list[Profile]
    wanted: list[WantedKernel] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)  # why some of a program's kernels are not known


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
        if each.finding.status == "stale":
            found.stale |= keys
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


def belonging(cache: Cache, items: Sequence[Item], sources: check.Sources) -> tuple[list[Item], SourceKeys]:
    """The items that go with the sources, or all if there are none; and what the sources ask for."""
    if not sources.paths:
        return list(items), SourceKeys()
    found = wanted(cache, items, sources)
    # A hit never reads a device binary, and they would double the size.
    items = [item for item in items if item.kind is not ItemKind.BINARY]
    theirs = related.split(cache, items, found.keys).theirs
    return [item for item in items if item in theirs], found


def requests(sources: check.Sources) -> SourceRequests:
    """A recording's are read. A sweep's jobs are run as far as their keys."""
    groups = job_groups.read(sources.paths, sources.gpus)
    found = SourceRequests([group.gpu for group in groups])
    found.failed += [str(lost.error) for lost in job_groups.losses(groups)]
    here = toolchain.describe()
    foreign: dict[Path, None] = {}
    for job in (job for group in groups for job in group.jobs):
        if isinstance(job.kernel, recording.Recorded):
            kernel = job.kernel.kernel
            now = context.recorded(kernel, kernel.env)
            now = structs.replace(
                now, nvcc=now.nvcc or kernel.request.context.nvcc
            )  # this machine may have none
            request = structs.replace(kernel.request, context=now)
            found.wanted.append(WantedKernel(f"{job} for {kernel.gpu.name}", request, kernel.tuner))
            if here.would_ask(request) != request:
                foreign[job.kernel.source] = None
    found.failed += [
        f"{path} was recorded with another TileLang or nvcc, so a program here misses its kernels."
        for path in foreign
    ]
    if sweeps := [group for group in groups if not isinstance(group.jobs[0].kernel, recording.Recorded)]:
        _add_elaborated(sweeps, sources, found)
    return found


def _add_elaborated(groups: Sequence[JobGroup], sources: check.Sources, found: SourceRequests) -> None:
    with check.elaborating(groups, sources) as (results, asked):
        tuners: dict[str | None, str] = {}
        for result in results:
            if not result.ok:
                found.failed.append(f"{result.job} for {result.gpu} failed: {headline(result.error)}")
            tuners |= {each.key: str(result.job) for each in result.artifacts if each.config is not None}
        for note in notes.read_all(asked):
            label = f"{note.request} for {note.gpu}"
            found.wanted.append(WantedKernel(label, note.request, tuners.get(note.request.key)))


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


def to_keep_remotely(held: Set[str], sources: check.Sources) -> SourceKeys:
    """As `to_keep`, given the keys that a remote holds."""
    found = SourceKeys()
    for path in sources.paths:
        own = requests(replace(sources, paths=[path]))
        keys = {key for each in own.wanted for key in (each.request.key, *each.request.aliases)}
        if held.isdisjoint(keys) and not own.failed:
            raise SetupError(f"No kernel of {path} is in the remote, so nothing was done.")
        found.keys |= keys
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
