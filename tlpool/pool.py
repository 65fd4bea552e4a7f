"""The pool, as callers see it."""

import atexit
import itertools
import os
import queue
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self

from tlpool.adapter import environment
from tlpool.cache.remote import settings
from tlpool.cache.store import Cache, roots_from
from tlpool.core import gpus as profiles
from tlpool.core.gpus import Profile
from tlpool.dispatch import unbuildable
from tlpool.dispatch.dispatcher import Dispatcher
from tlpool.dispatch.executor import DEFAULT_TIMEOUT, Executor, JobGroup, JobTaker, cancel_all
from tlpool.dispatch.job_state import JobFuture
from tlpool.errors import SetupError
from tlpool.fleet.interface import Fleet, FleetEvent
from tlpool.fleet.local import LocalFleet
from tlpool.jobs import MAX_JOBS, Job, check_count, not_a_job
from tlpool.process import capacity, limits, scratch
from tlpool.results import Report, Result, Tuned
from tlpool.server import client, connection

Gpu = str | os.PathLike[str] | Profile


class Pool:
    """Builds jobs into TileLang's cache, on this machine or on a Ray cluster.

    The cluster is used if `address` or RAY_ADDRESS is set, or if the caller has initialised Ray;
    `placement`, `wait` and `replicate` apply only there. With `server`, the resident server builds in place
    of workers of the pool's own. Leaving a `with` block waits for the jobs, unless an exception is on its
    way, which cancels them.

    A kernel that the cache lacks is looked for in `remote`, by default TLPOOL_REMOTE, and uploaded there once
    it is built.
    """

    def __init__(
        self,
        gpus: Gpu | Iterable[Gpu] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        address: str | None = None,
        workers: int | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        *,
        batch: bool = True,
        placement: Literal["default", "pinned", "any"] = "default",
        wait: float = 0,
        replicate: bool = False,
        server: bool = False,
        remote: str | os.PathLike[str] | None = None,
        remote_read_only: bool = False,
    ) -> None:
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise SetupError(f"The number of workers must be a whole number of at least 1, not {workers!r}.")
        environment.forwarded()
        timeout = limits.checked_timeout(timeout)
        self._gpus = _resolve_all(gpus) or [profiles.default(environment.setting("TILELANG_DEFAULT_TARGET"))]
        cache = Cache(roots_from(cache_dir or environment.setting("TILELANG_CACHE_DIR")))
        shared = settings.current(remote, remote_read_only)
        cache.open()
        env, on_cluster = dict(os.environ), uses_cluster(address)
        if not on_cluster and (replicate or wait or placement != "default"):
            raise SetupError("placement, wait and replicate need a cluster. Give its address.")
        if server and (on_cluster or workers or not batch):
            raise SetupError("A pool that uses the server cannot have a cluster, `workers` or `batch=False`.")

        def make_fleet(emit: Callable[[FleetEvent], None]) -> Fleet:
            if not on_cluster:
                cores = workers or environment.cpu_limit(capacity.default_cores())
                return LocalFleet(emit, cores, batch, env)
            from tlpool.fleet.ray.fleet import ClusterFleet

            cores = workers or environment.cpu_limit(None)
            return ClusterFleet(emit, cache, address, cores, batch, placement, wait)

        def make_own() -> JobTaker:
            return Dispatcher(make_fleet, replicate)

        served = client.ServerDispatcher(None, make_own) if server else None
        started_with = served.env if served else env
        self._executor = Executor(cache, served or make_own(), timeout, started_with, bool(cache_dir), shared)
        atexit.register(self._abort)
        try:
            for profile in self._gpus:
                self._executor.admit(profile)
        except BaseException:
            self._abort()
            raise

    def submit(
        self, job: Job, gpu: Gpu | None = None, timeout: float | None = None, priority: int = 0
    ) -> Future[Result]:
        """Start one job. A higher priority goes first. `cancel()` also stops a running job."""
        (future,) = self._executor.submit([JobGroup([job], self._one_type(gpu))], timeout, priority)
        return future

    def warm(
        self,
        jobs: Job | Iterable[Job | JobGroup],
        gpus: Gpu | Iterable[Gpu] | None = None,
        timeout: float | None = None,
        priority: int = 0,
        *,
        on_result: Callable[[Result], object] | None = None,
    ) -> Report:
        """Build each job for each GPU type, and wait. Results come by GPU type, then in the jobs' order.

        `on_result` is given each result as it comes, in this thread.
        """
        started = time.monotonic()
        if isinstance(jobs, str) or not isinstance(jobs, Job | Iterable):
            raise not_a_job(jobs)
        listed = [jobs] if isinstance(jobs, Job) else list(itertools.islice(jobs, MAX_JOBS + 1))
        groups = [each for each in listed if isinstance(each, JobGroup)]  # of sweep files and recordings
        if loose := [each for each in listed if not isinstance(each, JobGroup)]:
            groups += [JobGroup(loose, profile) for profile in _resolve_all(gpus) or self._gpus]
            check_count(sum(len(group.jobs) for group in groups))
        futures: list[JobFuture] = []
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        tell = on_result or (lambda result: None)
        try:
            for future in self._executor.submit(groups, timeout, priority):
                futures.append(future)
                future.add_done_callback(done.put)
            for _ in futures:
                tell(done.get().outcome())  # raises a set-up error now, and not after the rest
        except KeyboardInterrupt:
            cancel_all(futures)
            while not done.empty():
                if not (future := done.get()).cancelled():
                    tell(future.result())
            raise
        finally:
            cancel_all(futures)
        results = [future.outcome() for future in futures]
        unbuildable.note(self._executor.cache, results)
        return Report(results, time.monotonic() - started)

    def tune(
        self,
        job: Job,
        configs: Iterable[Mapping[str, Any]] | None = None,
        gpu: Gpu | None = None,
        reference: str | Callable[..., Any] | None = None,
        *,
        inputs: str | Callable[..., Any] | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        budget: float | str | None = None,
        fresh: bool = False,
        timeout: float | None = None,
        trial_timeout: float | None = None,
        trials: int | None = None,
        seed: int = 0,
        grid: Mapping[str, Iterable[Any]] | None = None,
        constraints: str | Callable[..., bool] | Sequence[str | Callable[..., bool]] = (),
        hints: str | Callable[..., Any] | Iterable[Mapping[str, Any]] = (),
    ) -> Tuned:
        """Build, check and time each config on a real GPU, and wait for the winner.

        A config is keywords on top of the job's. What is not given comes from the kernel's `@autotune`.
        `timeout` is each config's deadline for building, and `trial_timeout` for running.
        With `trials` or a `budget`, a guided search chooses which configs to try.
        """
        from tlpool.sources import quantities
        from tlpool.tune import spec, tuning

        seconds = None if budget is None else quantities.seconds(budget)
        allowed = spec.Limits(seconds, fresh, timeout, trial_timeout, trials, seed)
        wanted = spec.TuneSpec.checked(job, configs, reference, inputs, rtol, atol, hints)
        wanted = wanted.on_grid(grid, constraints, allowed.is_guided)
        (tuned,) = tuning.Tuning(self._executor, self._one_type(gpu), [wanted], allowed).run()
        return tuned

    def close(self, cancel: bool = False) -> None:
        """Wait for the jobs, or cancel them, and stop the workers."""
        try:
            self._executor.close(cancel)
        finally:
            atexit.unregister(self._abort)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self.close(cancel=error_type is not None)

    def _one_type(self, gpu: Gpu | None) -> Profile:
        if gpu is None and len(self._gpus) > 1:
            raise SetupError(f"Say which GPU type: this pool has {', '.join(p.name for p in self._gpus)}.")
        return self._gpus[0] if gpu is None else _resolve_all([gpu])[0]

    def _abort(self) -> None:
        if os.getpid() == self._executor.pid:
            self.close(cancel=True)


def executor_of(pool: Pool) -> Executor:
    """For the rest of the package. A member of `Pool` would be public."""
    return pool._executor


def scratch_cache() -> tempfile.TemporaryDirectory[str]:
    """A cache for a pool whose entries nobody wants."""
    return tempfile.TemporaryDirectory(prefix="tlpool-cache-", dir=scratch.scratch_parent())


def uses_cluster(address: str | None) -> bool:
    return bool(address or os.environ.get("RAY_ADDRESS")) or (
        "ray" in sys.modules and sys.modules["ray"].is_initialized()
    )


def uses_server(address: str | None, workers: int | None, batch: bool = True) -> bool:
    """Whether a command with these flags is to use the server: only one that is up already."""
    return batch and not (workers or uses_cluster(address)) and connection.is_up()


def _resolve_all(gpus: Gpu | Iterable[Gpu] | None) -> list[Profile]:
    named = [gpus] if isinstance(gpus, str | os.PathLike | Profile) else gpus or []
    return profiles.distinct([gpu if isinstance(gpu, Profile) else profiles.resolve(gpu) for gpu in named])
