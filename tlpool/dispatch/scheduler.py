"""Which task runs where and when. Pure logic: events come in as calls, and decisions go out as values.

A job is one task (its elaboration) and then a wait for builds, which jobs share by key.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from tlpool.core import retry

# Per core: tasks that a worker has yet to get through, and all its tasks with those waiting.
WINDOW = 3
CAPACITY = 96


@dataclass(frozen=True)
class Assign:
    worker: str
    task: int
    key: str | None  # None for an elaboration, whose task id is its job's
    priority: int
    parked: int | None = None


@dataclass(frozen=True)
class Stop:
    worker: str
    task: int


@dataclass(frozen=True)
class Hasten:
    """A task that a worker holds has a higher priority now."""

    worker: str
    task: int
    priority: int


@dataclass(frozen=True)
class GiveUp:
    """The task was lost too often. Answer with `elaborated` or `built`."""

    task: int
    key: str | None
    reason: str


@dataclass(frozen=True)
class Drop:
    """No job waits for this build any more."""

    task: int
    key: str


@dataclass(frozen=True)
class Finish:
    job: int


Decision = Assign | Stop | Hasten | GiveUp | Drop | Finish


@dataclass(slots=True, eq=False)
class _Task:
    id: int
    gpu: str
    priority: int
    key: str | None = None
    waiters: dict[int, str] | None = None  # a build's jobs and their GPU types, first come first
    strikes: float = 0
    limit: float = math.inf  # the most tasks that its worker may hold, itself included
    worker: "_WorkerLoad | None" = None
    ticket: int | None = None  # its live place in a queue; other places are stale


_Place = tuple[int, bool, int, _Task]  # in a queue


@dataclass(slots=True, eq=False)
class _WorkerLoad:
    name: str
    gpus: Collection[str] = ()
    cores: int = 0
    tasks: set[int] = field(default_factory=set)
    active: set[int] = field(default_factory=set)  # the tasks not waiting
    limits: dict[int, float] = field(default_factory=dict)  # of the suspects among them

    def room(self) -> bool:
        most = min([CAPACITY * self.cores, *self.limits.values()])
        return len(self.active) < WINDOW * self.cores and len(self.tasks) < most

    def crowd(self, task: int) -> int:
        """How many tasks are as likely as this one to have caused a loss."""
        return len(self.active if task in self.active else self.tasks)


class Scheduler:
    def __init__(self) -> None:
        self._workers: dict[str, _WorkerLoad] = {}
        self._tasks: dict[int, _Task] = {}
        self._builds: dict[str, _Task] = {}
        self._waits: dict[int, set[str]] = {}
        self._queues: dict[str, list[_Place]] = {}
        self._queued: Counter[str] = Counter()
        self._tickets = itertools.count()
        self._build_ids = itertools.count(-1, -1)  # apart from job ids, which are not negative
        self._decisions: list[Decision] = []

    def queued(self) -> dict[str, int]:
        return dict(+self._queued)

    def load(self) -> dict[str, int]:
        """How many tasks each worker holds."""
        return {name: len(worker.tasks) for name, worker in self._workers.items()}

    def holds(self, worker: str, task: int) -> bool:
        """False for a message about a task that was since stopped or moved."""
        return worker in self._workers and task in self._workers[worker].tasks

    def key_of(self, task: int) -> str:
        return self._tasks[task].key or ""

    def is_building(self, key: str) -> bool:
        return key in self._builds

    def set_worker(self, name: str, gpus: Collection[str], cores: int) -> None:
        worker = self._workers.setdefault(name, _WorkerLoad(name))
        worker.gpus, worker.cores = gpus, cores

    def remove_worker(self, name: str, reason: str, blame: bool = True) -> None:
        if worker := self._workers.pop(name, None):
            for task, crowd in [(task, worker.crowd(task)) for task in sorted(worker.tasks, key=abs)]:
                # A task that was waiting runs no user code, so it is a less likely cause.
                likely = task in worker.active or task in worker.limits
                self._strike(self._tasks[task], reason, (1 if likely else 0.5) if blame else 0, crowd)

    def submit(self, job: int, gpu: str, priority: int) -> None:
        self._tasks[job] = _Task(job, gpu, priority)
        self._enqueue(self._tasks[job])

    def mark_waiting(self, task: int) -> None:
        if worker := self._tasks[task].worker:
            worker.active.discard(task)

    def lost(self, task_id: int, reason: str, strikes: float = 1) -> None:
        task = self._tasks[task_id]
        self._strike(task, reason, strikes, task.worker.crowd(task_id) if task.worker else 1)

    def elaborated(self, job: int, missing: Iterable[str]) -> list[str]:
        """Make the job wait for these keys. Returns those that no other job had asked for."""
        task = self._tasks.pop(job)
        worker = task.worker
        self._unassign(task)
        keys = dict.fromkeys(missing)
        self._waits[job] = set(keys)
        new = [key for key in keys if key not in self._builds]
        for key in keys:
            self._join(key, task)
        if worker and len(new) == 1 and task.limit > 1 and worker.cores:
            # The child that elaborated is still there, and lowering in it saves a fork.
            self._assign(self._builds[new[0]], worker, parked=job)
        elif worker:
            self._decisions.append(Stop(worker.name, job))
        self._settle(job)
        return new

    def delivered(self, task: int) -> None:
        """The worker's part of a build is over. The key stays in flight until `built`."""
        self._unassign(self._tasks[task])

    def built(self, task_id: int) -> tuple[str, list[int]]:
        """End a build, well or badly. Returns its key and the jobs that waited for it, first come first."""
        task = self._tasks.pop(task_id, None)
        if task is None:
            return "", []
        assert task.key is not None and task.waiters is not None
        self._unassign(task)
        del self._builds[task.key]
        for job in task.waiters:
            self._waits[job].remove(task.key)
            self._settle(job)
        return task.key, list(task.waiters)

    def cancel(self, job: int) -> None:
        if job in self._tasks:
            self._stop(self._tasks[job])
        for key in self._waits.pop(job, ()):
            build = self._builds[key]
            assert build.waiters is not None
            del build.waiters[job]
            if not build.waiters:
                self._stop(self._builds.pop(key))
                self._decisions.append(Drop(build.id, key))
            elif build.gpu not in build.waiters.values():
                # The type that it was queued for may have no workers left.
                self._move(build, next(iter(build.waiters.values())), build.priority)

    def decide(self, feed: bool = True) -> list[Decision]:
        # One task per worker per round, so that a short queue is spread over all of them.
        with_room = (
            [worker for worker in self._workers.values() if worker.room()] if feed and +self._queued else []
        )
        with_room.sort(key=lambda worker: len(worker.tasks) / worker.cores)
        claimed: list[_Place] = []
        while with_room:
            with_room = [worker for worker in with_room if self._feed(worker, claimed) and worker.room()]
        for place in claimed:
            heapq.heappush(self._queues[place[-1].gpu], place)
        decisions, self._decisions = self._decisions, []
        return decisions

    def _feed(self, worker: _WorkerLoad, claimed: list[_Place]) -> bool:
        if (task := self._next(worker)) is None:
            return False
        if len(worker.tasks) < task.limit:
            self._assign(task, worker)
            return True
        # Let this worker drain for the suspects that it could run together. The others go on past them.
        for _ in range(int(limit := task.limit)):
            if (task := self._next(worker)) is None or task.limit > limit:
                break
            claimed.append(heapq.heappop(self._queues[task.gpu]))
        return False

    def _next(self, worker: _WorkerLoad) -> _Task | None:
        heads = [head for gpu in worker.gpus if (head := self._head(gpu))]
        return min(heads)[-1] if heads else None

    def _head(self, gpu: str) -> _Place | None:
        queue = self._queues.get(gpu, [])
        while queue and queue[0][-1].ticket != queue[0][2]:
            heapq.heappop(queue)
        return queue[0] if queue else None

    def _strike(self, task: _Task, reason: str, strikes: float, crowd: int) -> None:
        """With each loss a suspect shares a worker with half as many tasks.

        The innocent so get through side by side, and the guilty ends up alone, where a loss is its own.
        """
        self._unassign(task)
        task.strikes = min(task.strikes + strikes, retry.ATTEMPTS if task.limit == 1 else retry.CONFIRMATIONS)
        if task.strikes >= retry.ATTEMPTS:
            self._decisions.append(GiveUp(task.id, task.key, reason))
            return
        if strikes and task.strikes >= retry.CONFIRMATIONS:
            task.limit = math.ceil(crowd / 2)
        self._enqueue(task)

    def _join(self, key: str, job: _Task) -> None:
        build = self._builds.get(key)
        if build is None:
            build = _Task(next(self._build_ids), job.gpu, job.priority, key, {})
            self._builds[key] = self._tasks[build.id] = build
            self._enqueue(build)
        elif job.priority > build.priority:
            self._move(build, build.gpu, job.priority)
            if build.worker:
                self._decisions.append(Hasten(build.worker.name, build.id, job.priority))
        assert build.waiters is not None
        build.waiters[job.id] = job.gpu

    def _move(self, task: _Task, gpu: str, priority: int) -> None:
        queued = task.ticket is not None
        self._dequeue(task)
        task.gpu, task.priority = gpu, priority
        if queued:
            self._enqueue(task)

    def _settle(self, job: int) -> None:
        if not self._waits[job]:
            del self._waits[job]
            self._decisions.append(Finish(job))

    def _stop(self, task: _Task) -> None:
        if task.worker:
            self._decisions.append(Stop(task.worker.name, task.id))
        self._unassign(task)
        del self._tasks[task.id]

    def _enqueue(self, task: _Task) -> None:
        # Builds go before elaborations: work that has begun ends first, which bounds memory.
        task.ticket = next(self._tickets)
        place = (-task.priority, task.key is None, task.ticket, task)
        heapq.heappush(self._queues.setdefault(task.gpu, []), place)
        self._queued[task.gpu] += 1

    def _dequeue(self, task: _Task) -> None:
        if task.ticket is not None:
            task.ticket = None
            self._queued[task.gpu] -= 1

    def _assign(self, task: _Task, worker: _WorkerLoad, parked: int | None = None) -> None:
        self._dequeue(task)
        task.worker = worker
        worker.tasks.add(task.id)
        worker.active.add(task.id)
        if task.limit < math.inf:
            worker.limits[task.id] = task.limit
        self._decisions.append(Assign(worker.name, task.id, task.key, task.priority, parked))

    def _unassign(self, task: _Task) -> None:
        self._dequeue(task)
        if worker := task.worker:
            worker.tasks.discard(task.id)
            worker.active.discard(task.id)
            worker.limits.pop(task.id, None)
            task.worker = None
