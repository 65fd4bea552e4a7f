"""Which kernels of some sweeps and recordings a program on this machine would find in a cache."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from tlpool.adapter import context, environment, toolchain, upstream
from tlpool.cache import notes
from tlpool.cache.lookup import Finding, Lookup
from tlpool.cache.store import Cache
from tlpool.commands import this_machine
from tlpool.core.recording import Recorded
from tlpool.dispatch import unbuildable
from tlpool.dispatch.destination import Destination
from tlpool.dispatch.executor import JobGroup
from tlpool.errors import SetupError, log
from tlpool.pool import Pool, executor_of, scratch_cache, uses_server
from tlpool.results import Result, headline
from tlpool.sources import project

_OTHER_RELEASE = (
    "TileLang version: {} here, {} in the recording, so the program has other keys here. "
    "Install the recording's version, or record again with this one."
)


@dataclass(frozen=True)
class Checked:
    label: str
    gpu: str
    key: str | None
    finding: Finding
    is_config: bool = False  # of an `@autotune` call


@dataclass(frozen=True)
class Sources:
    """Sweep files and recordings, with the flags for finding their kernels."""

    paths: Sequence[Path]
    gpus: Sequence[str]
    address: str | None
    workers: int | None
    timeout: float | None

    def __post_init__(self) -> None:
        if not self.paths and (self.gpus or (self.address, self.workers, self.timeout) != (None,) * 3):
            raise SetupError("--gpu, --address, --workers and --timeout apply to sources, and none is named.")


@dataclass(frozen=True)
class Scope:
    """Whose view a check takes."""

    cache_is_named: bool = True  # if not, the program's code may move it
    own_variables: bool = False
    own_gpu: bool = False


def check(
    groups: Sequence[JobGroup], cache: Cache, sources: Sources, scope: Scope = Scope()
) -> Iterator[Checked]:
    hits: list[str] = []
    missed: list[Checked] = []  # held back until it is known which of their fellows are hit
    for each in _found(groups, cache, sources, scope):
        if each.is_config and each.finding.status == "miss":
            missed.append(each)
            continue
        if each.is_config and each.key and each.finding.status == "hit":
            hits.append(each.key)
        yield each
    causes = unbuildable.causes(cache, hits) if missed else {}
    for each in missed:
        yield (
            replace(each, finding=Finding("unbuildable", (causes[each.key],))) if each.key in causes else each
        )
    for rest in (group.lost for group in groups if group.lost):
        yield Checked(str(rest.job), rest.gpu, None, Finding("failed", (str(rest.error),)))


def _found(groups: Sequence[JobGroup], cache: Cache, sources: Sources, scope: Scope) -> Iterator[Checked]:
    lookup = Lookup(cache)
    destination = Destination(cache.roots, scope.cache_is_named, project.cache_in_file())
    recordings: dict[Path, list[Recorded]] = {}
    for kernel in (job.kernel for group in groups for job in group.jobs):
        if isinstance(kernel, Recorded):
            recordings.setdefault(kernel.source, []).append(kernel)
    for recorded in recordings.values():
        yield from _recorded(
            _for_this_gpu(recorded) if scope.own_gpu else recorded, lookup, destination, scope
        )
    if sweeps := [group for group in groups if not isinstance(group.jobs[0].kernel, Recorded)]:
        yield from _elaborated(sweeps, lookup, destination, sources)


def _for_this_gpu(recorded: Sequence[Recorded]) -> Sequence[Recorded]:
    """A program here asks for none of the kernels that were recorded for other types."""
    others = this_machine.other_types([each.kernel for each in recorded])
    if others:
        log.warning(
            f"The kernels that {recorded[0].source} has for {', '.join(others)} are not for this machine, "
            "and are left out. Name a type with -g to check it."
        )
    return [each for each in recorded if each.kernel.gpu.name not in others]


def _recorded(
    recorded: Sequence[Recorded], lookup: Lookup, destination: Destination, scope: Scope
) -> Iterator[Checked]:
    here = toolchain.describe()
    if scope.own_variables and here.tilelang:
        upstream.admit(here.tilelang, environment.setting(environment.CACHE_DIR))
    other_gpu = scope.own_gpu and this_machine.other_gpu([each.kernel for each in recorded])
    for each in recorded:
        request = each.kernel.request
        variables = this_machine.variables(each.kernel) if scope.own_variables else each.kernel.env
        request = msgspec.structs.replace(request, context=context.recorded(each.kernel, variables))
        own = here.would_ask(request)
        finding = lookup.in_any_order(request) if own == request else lookup.without_key(own)
        if own.tilelang != request.tilelang and finding.status == "miss":  # the other differences follow
            finding = Finding("miss", (_OTHER_RELEASE.format(own.tilelang, request.tilelang),))
        elif own != request and finding.status == "miss":
            hint = (
                "This machine's TileLang or nvcc is not the recording's, so the program has other keys here."
            )
            finding = Finding("miss", (*finding.reasons, hint))
        if "nvcc" in request.toolchain and here.nvcc is None:
            finding = Finding("miss", ("This machine has no nvcc, and TileLang runs it to make each key.",))
        reasons = [other_gpu] if other_gpu else []
        if scope.own_variables and (changed := list(this_machine.other_variables(each.kernel))):
            reasons += ["This machine's variables can give the program other keys.", *changed]
        if not destination.is_named and (moved := destination.objection(each.kernel.cache_dir)):
            reasons.append(moved)
        if reasons:
            finding = Finding("miss", tuple(reasons), finding.keys)
        yield Checked(str(each), each.kernel.gpu.name, request.key, finding, bool(each.kernel.tuner))


@contextlib.contextmanager
def elaborating(
    groups: Sequence[JobGroup], sources: Sources, destination: Destination | None = None
) -> Iterator[tuple[Iterator[Result], Cache]]:
    """The jobs' results, with nothing built, and a scratch cache whose notes hold their requests."""
    server = uses_server(sources.address, sources.workers)
    gpus = [group.gpu for group in groups]
    with (
        scratch_cache() as scratch,
        Pool(gpus, scratch, sources.address, sources.workers, server=server, remote="") as pool,
    ):
        executor = executor_of(pool)
        executor.skips_builds = True
        executor.destination = destination or executor.destination
        futures = list(executor.submit(groups, sources.timeout))
        yield (future.result() for future in futures), Cache([Path(scratch)])


def _elaborated(
    groups: Sequence[JobGroup], lookup: Lookup, destination: Destination, sources: Sources
) -> Iterator[Checked]:
    with elaborating(groups, sources, destination) as (results, asked):
        seen = set()
        for result in results:
            if not result.ok:
                yield Checked(str(result.job), result.gpu, None, Finding("failed", (headline(result.error),)))
            for artifact in result.artifacts:
                if artifact.ok and artifact.key and (note := notes.read(asked, artifact.key)):
                    seen.add(artifact.key)
                    which = f", {artifact.config or note.request}" if len(result.artifacts) > 1 else ""
                    finding, is_config = lookup.in_any_order(note.request), artifact.config is not None
                    yield Checked(f"{result.job}{which}", result.gpu, artifact.key, finding, is_config)
        for note in notes.read_all(asked):
            if note.request.key not in seen:
                yield Checked(
                    f"{note.request} at import", note.gpu, note.request.key, lookup.in_any_order(note.request)
                )
