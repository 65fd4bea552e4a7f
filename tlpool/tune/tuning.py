"""One sweep on one GPU type: its cases, its GPUs, its builds and its budget."""

import contextlib
import math
import queue
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial

from tlpool.adapter import environment
from tlpool.core.gpus import Profile
from tlpool.core.measurement import Load
from tlpool.core.messages import JobEnvironment
from tlpool.dispatch.executor import Executor, JobGroup, cancel_all
from tlpool.errors import SetupError, log
from tlpool.fleet.gpu_connection import GpuConnection, local_gpus
from tlpool.jobs import Job
from tlpool.process import capacity
from tlpool.results import Artifact, Result, Status, Trial, Tuned
from tlpool.tune import steps
from tlpool.tune.case import Case
from tlpool.tune.gpu_pool import Callback, GpuPool
from tlpool.tune.gpu_runner import GpuRunner
from tlpool.tune.guide import Guides
from tlpool.tune.pacing import Pacer
from tlpool.tune.shared import Shared
from tlpool.tune.spec import DEFAULT_TRIAL_TIMEOUT, Limits, TuneSpec

MAX_GPUS = 8  # one sweep must not take a shared cluster
WAIT_SECONDS = 60
_CLUSTER_CORES = 64  # a guided search learns little from more results at once than so many give


class Tuning:
    def __init__(
        self,
        executor: Executor,
        profile: Profile,
        specs: Sequence[TuneSpec],
        limits: Limits,
        on_trial: Callable[[Job, Trial], None] = lambda job, trial: None,
        connections: Sequence[GpuConnection] = (),
        guides: Guides | None = None,
    ) -> None:
        """With no `connections`, it measures on the GPUs of the executor's machine or cluster.

        `guides` lets it learn from the searches of an earlier sweep.
        """
        self._executor, self._profile, self._limits = executor, profile, limits
        began = time.monotonic()
        self._ends = began + (limits.budget or math.inf)
        self._events: queue.SimpleQueue[Callback] = queue.SimpleQueue()
        self._futures: list[Future[Result]] = []
        self.artifacts: dict[str, Artifact] = {}
        self.stopped: tuple[Status, str] | None = None
        executor.admit(profile)
        openings = [steps.open_case(executor.packer(profile), tune_spec) for tune_spec in specs]

        context = JobEnvironment(profile, environment.forwarded())
        deadline = limits.trial_timeout or DEFAULT_TRIAL_TIMEOUT
        timeout = limits.timeout or executor.timeout
        runners = [
            GpuRunner(connection, context, self._load, timeout, deadline, number)
            for number, connection in enumerate((connections or self._connections())[:MAX_GPUS])
        ]
        self._gpu_pool = GpuPool(runners, profile, self._events.put, self._none_left)
        shared = Shared(
            executor.cache,
            profile,
            self._gpu_pool,
            limits,
            deadline,
            self._build,
            self.artifacts,
            on_trial,
            guides or Guides(executor.cache, profile.name, limits.seed, limits.fresh),
            began,
        )
        self._winners = shared.winners
        self._cases = [
            Case(rank, *pair, shared) for rank, pair in enumerate(zip(specs, openings, strict=True))
        ]
        self._cores = _CLUSTER_CORES if executor.on_cluster else capacity.default_cores()

    def run(self) -> list[Tuned]:
        self._complain_at = time.monotonic() + WAIT_SECONDS
        try:
            self._gpu_pool.start()
            for case in self._cases:
                case.start()
            guided = [case for case in self._cases if case.is_guided]
            pacer = Pacer(guided, self._cores, time.monotonic(), self._ends)
            unfinished = self._cases[::-1]
            while unfinished and not self.stopped:
                if self._events.empty():  # so that each choice has all the results that are in
                    pacer.step(time.monotonic())
                self._handle_next()
                while unfinished and unfinished[-1].done:
                    unfinished.pop()
        finally:
            cancel_all(self._futures)
            self._gpu_pool.close()
        self._executor.push(list(self._winners))
        return self.results()

    def results(self) -> list[Tuned]:
        """Also after an interruption."""
        status, reason = self.stopped or (Status.CANCELLED, "The sweep was interrupted.")
        return [case.result(status, reason) for case in self._cases]

    def _handle_next(self) -> None:
        if self._gpu_pool.card is None and time.monotonic() > self._complain_at:
            self._complain_at = math.inf
            log.warning(
                f"No {self._profile.name} is ready to measure on yet. Other work may be holding them."
            )
        left = self._ends - time.monotonic()
        if left <= 0:
            self.stopped = Status.TIMEOUT, "The budget ran out."
            return
        with contextlib.suppress(queue.Empty):
            self._events.get(timeout=min(left, 0.2))()
        if self._executor.closed and not self.stopped:
            self._cancelled()

    def _none_left(self, reason: str) -> None:
        if self._gpu_pool.card is None:
            raise SetupError(reason)
        self.stopped = Status.CRASHED, reason

    def _build(self, jobs: Iterable[tuple[int, Job]], then: Callable[[int, Result], None]) -> None:
        def deliver(index: int, future: Future[Result]) -> None:
            self._events.put(self._cancelled if future.cancelled() else lambda: then(index, future.result()))

        numbered = dict(jobs)
        group = JobGroup(list(numbered.values()), self._profile, self._limits.timeout)
        for index, future in zip(numbered, self._executor.submit([group]), strict=True):
            self._futures.append(future)
            future.add_done_callback(partial(deliver, index))

    def _cancelled(self) -> None:
        reason = "The pool was closed." if self._executor.closed else "The server that builds was lost."
        self.stopped = Status.CANCELLED, reason

    def _load(self, key: str) -> Load:
        return steps.load(self._executor.cache, self.artifacts[key])

    def _connections(self) -> list[GpuConnection]:
        if self._profile.kind == "hip":
            raise SetupError(f"tlpool measures on NVIDIA GPUs and on `cpu`, and not on {self._profile.name}.")
        if not self._executor.on_cluster:
            return local_gpus(self._profile)
        from tlpool.fleet.ray.gpu_connection import cluster_gpus

        return cluster_gpus(self._profile)
