"""The inside of a pool: jobs go in, futures come out. Tuning and the commands use it too."""

import concurrent.futures
import functools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

from msgspec import structs

from tlpool.adapter import toolchain
from tlpool.cache.remote.settings import RemoteSettings
from tlpool.cache.store import Cache
from tlpool.core import debug_log
from tlpool.core.gpus import Profile
from tlpool.dispatch import remote_access, repro
from tlpool.dispatch.calls import Packer, Snapshots
from tlpool.dispatch.destination import Destination
from tlpool.dispatch.job_state import JobFuture, JobState, Submission
from tlpool.errors import SetupError, log
from tlpool.jobs import Job, not_a_job
from tlpool.process.limits import checked_timeout
from tlpool.results import Result

DEFAULT_TIMEOUT = 300.0
_MAX_PRIORITY = 1 << 60


class JobTaker(Protocol):
    """A dispatcher: this process's own, or the server's."""

    ships_code: bool

    def admit(self, profile: Profile) -> None: ...
    def submit(self, state: JobState) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class JobGroup:
    """Jobs for one GPU type."""

    jobs: Sequence[Job]
    gpu: Profile
    timeout: float | None = None
    lost: Result | None = None  # a failure that stands for what a damaged recording no longer holds


class Executor:
    def __init__(
        self,
        cache: Cache,
        dispatcher: JobTaker,
        timeout: float,
        env: Mapping[str, str],
        is_named: bool,
        remote: RemoteSettings | None = None,
    ) -> None:
        """`env` is the one that the workers start with. `is_named` if the caller has chosen the cache."""
        self.cache, self.dispatcher, self.timeout = cache, dispatcher, timeout
        self.destination = Destination(cache.roots, is_named)
        self._env, self.on_cluster = env, dispatcher.ships_code
        self.skips_builds = False
        self._remote = remote_access.connect(remote) if remote else None
        self._nvcc = toolchain.find_nvcc()
        self.closed = False
        self.pid = os.getpid()
        self._admitted: dict[str, Profile] = {}
        self._snapshots: Snapshots = {}
        self._pending: set[Future[Result]] = set()
        self._lock = threading.RLock()

    def admit(self, profile: Profile) -> None:
        with self._lock:
            self._check_open()
            if profile.name not in self._admitted:
                self.dispatcher.admit(profile)
                self._admitted[profile.name] = profile
            elif self._admitted[profile.name] != profile:
                raise SetupError(f"Two different GPU profiles are named {profile.name}. Rename one.")

    def packer(self, profile: Profile) -> Packer:
        if not self.on_cluster and profile.kind == "cuda" and self._has_other_nvcc():
            raise SetupError(
                f"The pool started with the nvcc {self._nvcc}, and CUDA_HOME or PATH now leads to "
                f"{toolchain.find_nvcc()}. Open a new pool."
            )
        snapshots = self._snapshots if self.on_cluster else None
        return Packer(profile, snapshots, self._env, self.destination.variable())

    def submit(
        self, groups: Iterable[JobGroup], timeout: float | None = None, priority: int = 0
    ) -> Iterator[JobFuture]:
        """`timeout` overrides the groups' own."""
        if not isinstance(priority, int) or abs(priority) > _MAX_PRIORITY:
            raise SetupError(f"priority must be a whole number, not {priority!r}.")
        submission = Submission(self.cache, self.destination, self.skips_builds, self._remote)
        for group in groups:
            seconds = checked_timeout(
                next(t for t in (timeout, group.timeout, self.timeout) if t is not None)
            )
            self.admit(group.gpu)
            packer = self.packer(group.gpu)
            for job in group.jobs:
                if not isinstance(job, Job):
                    raise not_a_job(job)
                call, code = packer.pack(job)
                future = JobFuture(
                    job, group.gpu.name, functools.partial(repro.offer, self.cache, self._env, call)
                )
                state = JobState(future, call, code, seconds, priority, submission)
                if debug_log.is_on():
                    state.call = structs.replace(call, is_logged=True)
                    state.on_trace = functools.partial(debug_log.debug, "%s: %s", str(future))
                with self._lock:
                    self._check_open()
                    self._pending.add(future)
                    future.add_done_callback(self._pending.discard)
                    self.dispatcher.submit(state)
                yield future

    def push(self, paths: Sequence[str]) -> None:
        """Upload entries that no job has built, such as tuning results."""
        warnings: list[str] = []
        if self._remote:
            self._remote.push(self.cache, paths, warnings.append)
        for warning in dict.fromkeys(warnings):
            log.warning(warning)

    def close(self, cancel: bool) -> None:
        with self._lock:
            if self.closed:
                return
            self.closed = True
        try:
            if not cancel:
                concurrent.futures.wait(self._pending.copy())
        finally:
            cancel_all(list(self._pending.copy()))
            self.dispatcher.close()

    def _has_other_nvcc(self) -> bool:
        changed = any(os.environ.get(name) != self._env.get(name) for name in toolchain.NVCC_VARIABLES)
        return changed and toolchain.find_nvcc() != self._nvcc

    def _check_open(self) -> None:
        if self.closed or os.getpid() != self.pid:
            raise RuntimeError("The pool is closed, or belongs to the process that this one was forked from.")


def cancel_all(futures: Sequence[Future[Result]]) -> None:
    for future in reversed(futures):  # last first, or each cancellation would start the next job
        future.cancel()
