"""A job's use of its remote: after the cache has missed, and after its builds. It never fails the job."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence, Set
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tlpool.cache.remote.settings import RemoteSettings
from tlpool.core.messages import Upload
from tlpool.dispatch.cache_access import CacheAccess, LookedUp
from tlpool.dispatch.job_state import JobState
from tlpool.results import PULL_PHASE, Status

if TYPE_CHECKING:
    from tlpool.cache.remote.tier import Remote

_NODE_DECLINED = (
    "A node could not upload for itself, so this machine does, which can hold a large cluster back. "
    "Give the nodes credentials, and this machine's endpoint and TLPOOL_REMOTE_KEY."
)


def connect(settings: RemoteSettings) -> "Remote":
    from tlpool.cache.remote.tier import Remote

    return Remote(settings)


# Jobs share connections, and what is known of a remote's health, only if all their credentials are equal.
shared = functools.lru_cache(16)(connect)


def look_up(
    access: CacheAccess, locally: Callable[[], LookedUp], state: JobState, building: Set[str]
) -> LookedUp:
    found, remote = locally(), state.submission.remote
    requests = (each.request for each in found.asked if each.request and not each.error)
    missing = {
        each.key: each for each in requests if each.key not in found.outcomes and each.key not in building
    }
    if not (remote and missing):
        return found
    wanted = list(missing.values())
    if state.recorded and wanted[0].context.nvcc is None:  # this machine's does not count, or it has none
        nvcc = state.recorded.kernel.request.context.nvcc
        wanted = [replace(wanted[0], context=replace(wanted[0].context, nvcc=nvcc))]
    began = time.monotonic()
    with _warnings_of(state) as warnings:
        for pulled in remote.pull(state.submission.cache, state.future.gpu, wanted, warnings.append):
            if outcome := access.find(missing[pulled.key], state):
                found.outcomes[pulled.key] = outcome
                state.seconds[PULL_PHASE] = time.monotonic() - began
    for key in missing:
        state.trace(
            "%s %s in the remote %s", "hit" if key in found.outcomes else "miss", key[:12], remote.settings
        )
    return found


def for_node(state: JobState) -> Upload | None:
    """No credential goes to a node. A folder is left out, since a node may have another at that path."""
    remote = state.submission.remote
    if remote is None or remote.settings.read_only or not remote.settings.scheme:
        return None
    return Upload(remote.settings.url, remote.settings.fingerprint())


def to_push(state: JobState) -> list[str]:
    """The entries that were built for this job, unless their node has uploaded them."""
    remote = state.submission.remote
    if remote is None or remote.settings.read_only:
        return []
    built = (each for each in state.outcomes.values() if each.status is Status.BUILT)
    done = for_node(state)
    return [path for each in built if not (done and each.uploaded == done) for path in each.entries]


def push(state: JobState, paths: Sequence[str], on_cluster: bool) -> None:
    remote = state.submission.remote
    assert remote is not None
    with _warnings_of(state) as warnings:
        for path in remote.push(state.submission.cache, paths, warnings.append):
            state.trace("uploaded %s to the remote %s", path, remote.settings)
        if on_cluster and for_node(state) and not warnings:
            warnings.append(_NODE_DECLINED)


@contextlib.contextmanager
def _warnings_of(state: JobState) -> Iterator[list[str]]:
    """They stay out of the job's log, since they are not about its kernel."""
    warnings: list[str] = []
    try:
        yield warnings
    except Exception as error:
        warnings.append(f"The remote was passed over, since tlpool failed with {type(error).__name__}.")
    for warning in warnings:  # each job's, while the user is warned once
        state.trace("%s", warning)
    state.warnings = tuple(dict.fromkeys([*state.warnings, *warnings]))
