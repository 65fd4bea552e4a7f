"""A pool's reading and writing of its cache. That can take seconds, so the dispatcher's thread does none."""

import functools
import os
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from tlpool.adapter import context, toolchain
from tlpool.cache import notes
from tlpool.cache.store import CacheError
from tlpool.core.messages import Built, KernelRequest
from tlpool.core.recording import Recorded
from tlpool.core.request import Request, Usage
from tlpool.dispatch import tracing
from tlpool.dispatch.gathering import Gathering
from tlpool.dispatch.job_state import JobState, KeyOutcome
from tlpool.fleet.interface import WorkerOffer
from tlpool.results import CUTEDSL_CUBIN, Status

_RECORDED_CALLBACK = (
    "The kernel was recorded while {} was registered. That changes its binary and not its key, "
    "and a recording holds no code. Build it from a job whose module registers it."
)
_OTHER_TOOLCHAIN = "{} was recorded with another TileLang or nvcc, so a program here misses its kernels."


@dataclass
class LookedUp:
    asked: list[KernelRequest]
    outcomes: dict[str, KeyOutcome]  # of the keys that need no build
    warnings: list[str]


@dataclass
class CacheAccess:
    on_cluster: bool
    gathering: Gathering = field(default_factory=Gathering)

    def look_up(
        self, state: JobState, asked: Sequence[KernelRequest], worker: WorkerOffer | None, building: Set[str]
    ) -> LookedUp:
        """The keys in `building` are passed over."""
        found = LookedUp([], {}, [])
        if recorded := state.recorded:
            asked = [self._recorded(recorded, state, found.warnings)]
        for each in asked:
            if each.request and not each.error:
                found.warnings += _path_warnings(each.request, state, worker)
                each = replace(each, error=_objection(each.request, each.cache_dir, state, found.warnings))
            found.asked.append(each)
        for request in (each.request for each in found.asked if each.request and not each.error):
            tracing.lookup(state, request, request.key in building)
            if request.key not in building and (outcome := self.find(request, state)):
                found.outcomes[request.key] = outcome
        return found

    def publish(self, request: Request, state: JobState, built: Built, node: str) -> KeyOutcome:
        if not built.outcome.status.ok:
            return KeyOutcome(built.outcome.status, built.outcome.error, rejected=built.outcome.rejected)
        # A recording's headers that were not sent are the node's own.
        if state.recorded and (reasons := request.context.differences(built.context)):
            error = (
                f"This machine and node {node} differ in {reasons[0].partition(': ')[0]}. Make them match."
            )
            return KeyOutcome(Status.FAILED, error)
        try:
            note = notes.Note(notes.FORMAT_VERSION, state.future.gpu, request, built.usage)
            return _entry(
                Status.BUILT,
                self.gathering.publish(state.submission.cache, note, built),
                request,
                built.usage,
            )
        except Exception as error:
            return KeyOutcome(Status.FAILED, str(error))

    @functools.cached_property
    def _toolchain(self) -> toolchain.Toolchain:
        return toolchain.describe()

    def _recorded(self, recorded: Recorded, state: JobState, warnings: list[str]) -> KernelRequest:
        request = recorded.kernel.request
        if request.callbacks:
            return KernelRequest(request, _RECORDED_CALLBACK.format(request.callbacks[0]))
        cwd = state.call.environment.cwd or context.working_folder()  # the server's is not its client's
        here = context.recorded(recorded.kernel, state.call.environment.env, cwd)
        if self.on_cluster:  # the nodes' nvcc counts, and the caller may have another
            here = replace(here, nvcc=None)
        elif self._toolchain.would_ask(request) != request:
            warnings.append(_OTHER_TOOLCHAIN.format(recorded.source))
        if objection := state.submission.destination.objection(recorded.kernel.cache_dir):
            warnings.append(objection)  # only a warning, since that may be another machine's folder
        # `Path.is_file` raises for a name that is too long, or a folder that may not be entered.
        carried = {path: sha for path, sha in here.headers.items() if not os.path.isfile(Path(cwd, path))}
        conflict = state.submission.carried_conflict(request.key, carried)
        return KernelRequest(replace(request, context=here), conflict)

    def find(self, request: Request, state: JobState) -> KeyOutcome | None:
        cache = state.submission.cache
        try:
            path, usage = self.gathering.find(cache, state.future.gpu, request)
        except CacheError as error:
            return KeyOutcome(Status.FAILED, str(error))
        if path:
            return _entry(Status.CACHED, path, request, usage, keep=bool(cache.unwritable))
        return KeyOutcome(Status.CACHED) if state.submission.skips_builds else None


def _entry(status: Status, path: Path, request: Request, usage: Usage, keep: bool = False) -> KeyOutcome:
    remains = request.backend == "cutedsl" and not os.path.exists(path / CUTEDSL_CUBIN)
    entries = request.entry, *request.alias_entries
    return KeyOutcome(status, None, path, usage, False, request if keep else None, entries, remains)


def _objection(request: Request, moved_to: str | None, state: JobState, warnings: list[str]) -> str | None:
    """Why the program would not get this kernel though it were built."""
    destination = state.submission.destination
    if error := destination.objection(moved_to):
        if not destination.is_named:
            return error
        warnings.append(error)
    return state.submission.conflict(request)


def _path_warnings(request: Request, state: JobState, worker: WorkerOffer | None) -> list[str]:
    origin, warnings = state.call.origin, []
    if origin.linked and origin.file and request.holds(origin.file):
        warnings.append(
            f"A kernel's key holds the path {origin.file}, as `T.device_assert` puts it there. A program "
            f"that imports the file through a symbolic link, as {origin.linked}, will miss it."
        )
    return warnings + [
        f"A kernel's key holds the install path {path} of node {worker.node}. Machines that "
        "install the library elsewhere will miss it. Install it at one path everywhere."
        for path in (worker.foreign_paths if worker else ())
        if worker and request.holds(path)
    ]
