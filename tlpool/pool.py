"""The pool, as callers see it."""

import atexit
import itertools
import os
import queue
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Self

from tlpool.adapter import environment, toolchain
from tlpool.core import debug_log
from tlpool.core import gpus as profiles
from tlpool.core.gpus import Profile
from tlpool.dispatch import unbuildable
from tlpool.dispatch.destination import Destination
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
from tlpool.sources import project

Gpu = str | os.PathLike[str] | Profile


class Pool:
    """Builds jobs into TileLang's cache, on this machine or on a Ray cluster.

    Use it in a `with` block. Leaving the block waits for the jobs, or cancels them if an exception is on
    its way. Threads may share a pool, and it imports neither TileLang nor torch into your process.

    If `gpus`, `cache_dir`, `address`, `timeout`, `remote` or `remote_read_only` is not given, it comes from
    the variable that is named below, and failing that from `[tool.tlpool]` in your `pyproject.toml`.

    Args:
        gpus: One or more GPU types to build for. Each is a name such as `"H100"`, an architecture such as
            `"sm_90a"`, or a profile file. The variable is `TILELANG_DEFAULT_TARGET`, and the default is
            this machine's GPU.
        cache_dir: The cache to build into. The variable is `TILELANG_CACHE_DIR`, and the default is
            `~/.tilelang/cache`. A program finds the kernels only if its own variable names that folder.
        address: A Ray cluster to build on: its head's `"HOST:PORT"`, `"ray://HOST:PORT"` or `"auto"`. The
            variable is `RAY_ADDRESS`. A cluster is also used if your program has initialised Ray.
        workers: How many cores to build on. The default is all that are at hand.
        timeout: The seconds that a job may take to ask for its kernels, and that each kernel may take to
            compile. Waiting in a queue does not count. The default is 300.
        batch: Whether kernels may share an nvcc run, which is faster and gives the same machine code.
        placement: Which nodes of a cluster may build: those that have the GPU type or no GPU
            (`"default"`), only those that have the type (`"pinned"`), or all (`"any"`).
        wait: The seconds to wait for a cluster's autoscaler if no node may build.
        replicate: Whether to also put each kernel into the cache of every node that has its GPU type.
        server: Whether to build in the server of `tlpool run`, which stays up between programs. It cannot
            be combined with a cluster, `workers` or `batch=False`.
        remote: A bucket, web server or folder through which machines share kernels, as in
            `"s3://bucket/kernels"`. A kernel that the cache lacks is looked for there, and uploaded once it
            is built. The variable is `TLPOOL_REMOTE`, and `""` means no remote.
        remote_read_only: Whether to upload nothing. The variable is `TLPOOL_REMOTE_READ_ONLY`.

    Raises:
        SetupError: An argument or a setting is bad, or this machine or the cluster cannot build.
    """

    def __init__(
        self,
        gpus: Gpu | Iterable[Gpu] | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        address: str | None = None,
        workers: int | None = None,
        timeout: float | None = None,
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
        debug_log.start()
        environment.forwarded()
        seconds = limits.checked_timeout(project.timeout(timeout, DEFAULT_TIMEOUT).value)
        self._gpus = _resolve_all(gpus) or project.gpus().value
        cache, shared = project.cache(cache_dir or None), project.remote(remote, remote_read_only)
        cache.open()
        if server and project.address(address).is_from_file:
            address = ""  # an argument beats the file
        cluster, env, on_cluster = project.address(address), dict(os.environ), uses_cluster(address)
        toolchain.log()
        if not on_cluster and (replicate or wait or placement != "default"):
            raise SetupError("placement, wait and replicate need a cluster. Give its address.")
        if server and (on_cluster or workers or not batch):
            raise SetupError("A pool that uses the server cannot have a cluster, `workers` or `batch=False`.")

        def make_fleet(emit: Callable[[FleetEvent], None]) -> Fleet:
            if not on_cluster:
                cores = workers or environment.cpu_limit(capacity.default_cores())
                return LocalFleet(emit, cores, batch, env)
            cores = workers or environment.cpu_limit(None)
            with project.naming_the_file(cluster) as named:
                from tlpool.fleet.ray.fleet import ClusterFleet

                return ClusterFleet(emit, cache, named, cores, batch, placement, wait)

        def make_own() -> JobTaker:
            return Dispatcher(make_fleet, replicate)

        served = client.ServerDispatcher(None, make_own) if server else None
        started_with = served.env if served else env
        self._executor = Executor(cache, served or make_own(), seconds, started_with, bool(cache_dir), shared)
        self._executor.destination = Destination(cache.roots, bool(cache_dir), project.cache_in_file())
        atexit.register(self._abort)
        try:
            for profile in self._gpus:
                self._executor.admit(profile)
        except BaseException:
            self._abort()
            raise
        project.warn_if_unknown_to_tilelang(cache_dir or None)

    def submit(
        self, job: Job, gpu: Gpu | None = None, timeout: float | None = None, priority: int = 0
    ) -> Future[Result]:
        """Start one job, and return at once.

        Args:
            job: The call whose kernels are to be built.
            gpu: The GPU type to build for. It may be left out if the pool has only one.
            timeout: Seconds, in place of the pool's timeout.
            priority: Jobs with a higher number go first.

        Returns:
            A future of the job's result. A failed compile is a result too, and not an exception. The
            future's `cancel()` also stops a job that is running.
        """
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
        """Build each job for each GPU type, and wait for them all.

        Args:
            jobs: One job or many, such as the list that `grid` gives.
            gpus: GPU types, in place of the pool's.
            timeout: Seconds, in place of the pool's timeout.
            priority: Jobs with a higher number go first.
            on_result: A function that is called with each result as it comes, in this thread.

        Returns:
            A report whose results come by GPU type, and then in the jobs' order.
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

        A config is a dictionary of keywords that are added to the job's. What is not given here comes from
        the kernel's `@tilelang.autotune`. A function may be passed as it is, or named as `"file.py:name"`.

        Args:
            job: The call to tune. It must ask for one kernel.
            configs: The configs to try. A config's key `pass_configs` adds to the kernel's pass configs.
            gpu: The GPU type to measure on. It may be left out if the pool has only one.
            reference: A function from the inputs to the right outputs. With none, no output is checked.
            inputs: A function from the kernel's input parameters to a list of inputs, like TileLang's
                `supply_prog`. By default the inputs are random and seeded.
            rtol: The relative tolerance. The default is 0.02, or twice the dtype's epsilon if that is more.
            atol: The absolute tolerance. The default follows the size of the reference's elements.
            budget: Have a model choose which configs to try, for so long in all, as in `90` or `"2m"`.
            fresh: Whether to ignore the trials that earlier calls have saved in the cache.
            timeout: The seconds for building one config and for running the reference, in place of the
                pool's timeout.
            trial_timeout: The seconds for one config's launches. The default is 30.
            trials: Have a model choose so many configs. With neither this nor a budget, all are tried.
            seed: Fixes the random choices of that model's search.
            grid: Values for each keyword. Each of `configs` is tried with every combination of them.
            constraints: Which of those to keep. Each is an expression such as `"bm * bn <= 16384"`, or a
                function of one dictionary, which holds the job's keywords and the config.
            hints: Where the model's search starts: up to 32 configs, or a function that returns them from
                the job's arguments.

        Returns:
            The winner and every trial. If no config passes, its `ok` is false.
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
        """Wait for the jobs, and stop the workers. Leaving a `with` block does this for you.

        Args:
            cancel: Whether to cancel the unfinished jobs instead of waiting for them.
        """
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
    return bool(project.address(address).value) or project.has_joined_ray()


def uses_server(address: str | None, workers: int | None, batch: bool = True) -> bool:
    """Whether a command with these flags is to use the server: only one that is up already."""
    return batch and not (workers or uses_cluster(address)) and connection.is_up()


def _resolve_all(gpus: Gpu | Iterable[Gpu] | None) -> list[Profile]:
    named = [gpus] if isinstance(gpus, str | os.PathLike | Profile) else gpus or []
    return profiles.distinct([gpu if isinstance(gpu, Profile) else profiles.resolve(gpu) for gpu in named])
