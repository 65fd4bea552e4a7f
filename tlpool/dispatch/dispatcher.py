"""The pool's thread. It feeds events to the scheduler and acts on its decisions, and never waits for a disk.

submit ─▶ Elaborate ─▶ worker ─▶ Elaborated ─▶ in the cache? ──yes──▶ result
                                                   │ no                 ▲
                          worker ◀─ Build ◀────────┘                    │
                             └────▶ Built ─▶ verify and publish ────────┘
"""

import contextlib
import itertools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

from msgspec import structs

from tlpool.cache.remote import settings
from tlpool.core import messages
from tlpool.core.gpus import Profile
from tlpool.core.messages import Built, Elaborated, Outcome
from tlpool.core.request import Request
from tlpool.dispatch import remote_access, scheduler, tracing
from tlpool.dispatch.cache_access import CacheAccess, LookedUp
from tlpool.dispatch.job_state import JobFuture, JobState, KeyOutcome
from tlpool.errors import SetupError, log
from tlpool.fleet import interface
from tlpool.fleet.interface import Fleet, FleetEvent, WorkerOffer
from tlpool.results import Result, Status

READERS = 8
PUBLISHERS = 24
MAX_UNPUBLISHED = 256  # with this many builds in memory, workers wait for the cache
SPARE_CODE = 8  # versions of the user's files that a worker keeps when no job needs them
_BURST = 256  # events handled between two rounds of decisions


@dataclass(slots=True)
class _PendingBuild:
    owner: JobState
    request: Request
    holder: str | None  # the worker that made the request, and so has its TIR
    timeout: float = 0.0  # the longest of its jobs'
    running_with: float = 0.0

    def is_for(self, state: JobState) -> bool:
        """The server's clients each have a cache."""
        return self.owner.submission.cache.roots == state.submission.cache.roots


@dataclass
class _WorkerState:
    offer: WorkerOffer
    code: dict[str, None] = field(default_factory=dict)  # digests, least recently used first


class Dispatcher:
    def __init__(
        self,
        make_fleet: Callable[[Callable[[FleetEvent], None]], Fleet],
        replicate: bool = False,
    ) -> None:
        self._events: queue.SimpleQueue[FleetEvent | Callable[[], object] | None] = queue.SimpleQueue()
        self.fleet = make_fleet(self._events.put)
        self.ships_code = self.fleet.ships_code
        self._access = CacheAccess(self.ships_code)
        self._scheduler = scheduler.Scheduler()
        self._ids = itertools.count()
        self._jobs: dict[int, JobState] = {}
        self._unresolved: set[Future[Result]] = set()  # a job leaves `_jobs` before its uploads
        self._builds: dict[str, _PendingBuild] = {}
        self._workers: dict[str, _WorkerState] = {}
        # By key, while a lookup holds one: whether a build of that key has ended since.
        self._build_ends = weakref.WeakValueDictionary[str, threading.Event]()
        self._unpublished = 0
        self._served: set[str] = set()
        self._warn_once = lru_cache(4096)(log.warning)
        self._readers = ThreadPoolExecutor(READERS, "tlpool-lookup")
        self._publishers = ThreadPoolExecutor(PUBLISHERS, "tlpool-publish")
        self._transfers = ThreadPoolExecutor(settings.THREADS, "tlpool-remote")
        self._replicators = ThreadPoolExecutor(PUBLISHERS, "tlpool-replicate") if replicate else None
        self._thread = threading.Thread(target=self._run, name="tlpool-dispatch", daemon=True)
        self._thread.start()

    def admit(self, profile: Profile) -> None:
        self.fleet.admit(profile)

    def submit(self, state: JobState) -> None:
        job = next(self._ids)
        self._events.put(partial(self._accept, job, state))
        state.future.add_done_callback(partial(self._on_done, job))

    def forget(self, code: str) -> None:
        """Have the workers end the imports of an origin's `code`."""

        def tell() -> None:
            for worker in self._workers:
                self.fleet.send(worker, messages.Forget(code))

        self._events.put(tell)

    def close(self) -> None:
        self._events.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self.fleet.close()
        self._readers.shutdown(cancel_futures=True)
        self._transfers.shutdown(wait=False, cancel_futures=True)
        self._publishers.shutdown()  # what was already built is kept
        self._access.gathering.close()
        if self._replicators:
            self._replicators.shutdown(wait=False, cancel_futures=True)

    def _run(self) -> None:
        while True:
            try:
                for turn in range(_BURST):
                    if turn and self._events.empty():
                        break
                    if (event := self._events.get()) is None:
                        return
                    self._handle(event)
                while decisions := self._scheduler.decide(feed=self._unpublished < MAX_UNPUBLISHED):
                    for decision in decisions:
                        self._act(decision)
                self.fleet.note_demand(self._scheduler.queued(), self._scheduler.load())
            except Exception as error:  # a bug here must not leave callers waiting for ever
                log.exception("tlpool's dispatcher failed")
                for future in list(self._unresolved):
                    _fail(future, error)
                for job in list(self._jobs):
                    self._abandon(job, error)

    def _handle(self, event: FleetEvent | Callable[[], object]) -> None:
        match event:
            case WorkerOffer():
                tracing.offer(event, is_new=event.worker not in self._workers)
                self._workers.setdefault(event.worker, _WorkerState(event)).offer = event
                self._served |= event.gpus
                self._scheduler.set_worker(event.worker, event.gpus, event.cores)
            case interface.WorkerLeft():
                tracing.departure(event, self._scheduler.load().get(event.worker, 0))
                self._workers.pop(event.worker, None)
                self._scheduler.remove_worker(event.worker, event.reason, event.blame)
            case interface.NoEligibleNode():
                self._fail_unserved(event)
            case interface.WorkerMessage(worker, message):
                if hasattr(message, "id") and self._scheduler.holds(worker, message.id):
                    self._receive(self._workers[worker].offer, message)
            case _:
                event()

    def _receive(self, worker: WorkerOffer, message: messages.Event) -> None:
        match message:
            case messages.Logged():
                self._owner(message.id).trace("%s", message.text)
            case messages.Waiting():
                self._scheduler.mark_waiting(message.id)
            case messages.Lost():
                self._owner(message.id).trace("was lost, and may be tried again: %s", message.reason)
                self._scheduler.lost(message.id, message.reason, strikes=message.blame)
            case Elaborated():
                self._look_up(message, worker)
            case Built():
                build = self._builds[self._scheduler.key_of(message.id)]
                if message.outcome.status is Status.TIMEOUT and build.timeout > build.running_with:
                    build.owner.trace("is built again, since a job with a longer deadline has joined")
                    self._scheduler.lost(message.id, "", strikes=0)
                    return
                self._scheduler.delivered(message.id)
                self._unpublished += 1
                work = partial(self._access.publish, build.request, build.owner, message, worker.node)
                then = partial(self._published, message.id, message.outcome, message.uploaded, worker.node)
                self._in_thread(self._publishers, work, then)

    def _owner(self, task: int) -> JobState:
        return self._jobs.get(task) or self._builds[self._scheduler.key_of(task)].owner

    def _act(self, decision: scheduler.Decision) -> None:
        match decision:
            case scheduler.Assign():
                self._start(decision)
            case scheduler.Stop():
                self.fleet.send(decision.worker, messages.Cancel(decision.task))
            case scheduler.Hasten():
                self.fleet.send(decision.worker, messages.Promote(decision.task, decision.priority))
            case scheduler.GiveUp(task, key, reason):
                outcome = Outcome(Status.CRASHED, f"The job was lost each time that it ran: {reason}.")
                if key is not None:
                    self._built(task, outcome, None, KeyOutcome(outcome.status, outcome.error))
                elif task in self._jobs:
                    self._looked_up(Elaborated(task, outcome), None, [], LookedUp([], {}, []))
            case scheduler.Drop() if not self._scheduler.is_building(decision.key):
                self._builds.pop(decision.key, None)
            case scheduler.Finish():
                if (state := self._jobs.pop(decision.job, None)) and state.again:
                    state.trace("starts again, since the build that it waited for was not for it")
                    state.restart()
                    self._accept(decision.job, state)
                elif state and (paths := remote_access.to_push(state)):
                    work = partial(remote_access.push, state, paths, self.ships_code)
                    self._in_thread(self._transfers, work, lambda _: self._finish(state))
                elif state:
                    self._finish(state)

    def _finish(self, state: JobState) -> None:
        tracing.result(state, result := state.result())
        for warning in state.warnings:
            self._warn_once(warning)
        if self._replicators:
            work = partial(self._replicated, state, result)
            self._in_thread(self._replicators, work, partial(_resolve, state.future))
        else:
            _resolve(state.future, result)

    def _accept(self, job: int, state: JobState) -> None:
        self._jobs[job] = state
        self._unresolved.add(state.future)
        state.future.add_done_callback(self._unresolved.discard)
        if state.recorded:  # it needs no worker to elaborate it
            self._look_up(Elaborated(job, Outcome(Status.BUILT)), None)
        else:
            self._scheduler.submit(job, state.future.gpu, state.priority)

    def _on_done(self, job: int, future: Future[Result]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
            self._events.put(partial(self._cancel, job))

    def _cancel(self, job: int) -> JobState | None:
        self._scheduler.cancel(job)
        return self._jobs.pop(job, None)

    def _abandon(self, job: int, error: Exception) -> None:
        _fail(self._jobs[job].future, error)
        with contextlib.suppress(KeyError):
            self._cancel(job)

    def _fail_unserved(self, event: interface.NoEligibleNode) -> None:
        for job, state in list(self._jobs.items()):
            if state.future.gpu != event.gpu:
                continue
            if event.gpu not in self._served:
                self._abandon(job, SetupError(event.reason))
            else:  # in mid-run, what was built deserves a report
                self._cancel(job)
                _resolve(
                    state.future,
                    Result(job=state.future.job, gpu=event.gpu, status=Status.FAILED, error=event.reason),
                )

    def _start(self, run: scheduler.Assign) -> None:
        if not self._scheduler.holds(run.worker, run.task):  # overtaken by a later event of the same round
            if run.parked is not None:
                self.fleet.send(run.worker, messages.Cancel(run.parked))
            return
        command: messages.Command
        if run.key is None:
            state = self._jobs[run.task]
            command = messages.Elaborate(run.task, run.priority, state.timeout, state.call)
        else:
            build = self._builds[run.key]
            state, request = build.owner, build.request
            if build.holder == run.worker:
                build.holder, request = None, structs.replace(request, tir=b"", script=b"")
            build.running_with = build.timeout
            roots = tuple(map(str, state.submission.cache.roots))
            upload = remote_access.for_node(state) if self.ships_code else None
            command = messages.Build(
                run.task, run.priority, build.timeout, state.call, request, run.parked, roots, upload
            )
        state.trace("goes to worker %s to %s", run.worker, f"build {run.key}" if run.key else "be elaborated")
        if state.code:
            self._send_code(run.worker, state.code)
        self.fleet.send(run.worker, command)

    def _send_code(self, worker: str, code: messages.Code) -> None:
        held = self._workers[worker].code
        is_new = held.pop(code.digest, True)
        held[code.digest] = None
        if not is_new:
            return
        self.fleet.send(worker, code)
        if len(held) > SPARE_CODE:
            owners = (*self._jobs.values(), *(build.owner for build in self._builds.values()))
            needed = {state.code.digest for state in owners if state.code}
            for digest in [digest for digest in held if digest not in needed][:-SPARE_CODE]:
                del held[digest]
                self.fleet.send(worker, messages.Forget(digest))

    def _look_up(self, message: Elaborated, worker: WorkerOffer | None) -> None:
        state = self._jobs[message.id]
        made = [asked.request for asked in message.asked if asked.request]
        requests = [state.recorded.kernel.request] if state.recorded else made
        keys = [key for request in requests for key in (request.key, *request.aliases)]
        ends = [self._build_ends.setdefault(key, threading.Event()) for key in keys]
        building = {
            key for key in keys if self._scheduler.is_building(key) and self._builds[key].is_for(state)
        }
        work = partial(self._access.look_up, state, message.asked, worker, building)
        threads = self._readers
        if state.submission.remote:
            threads, work = (
                self._transfers,
                partial(remote_access.look_up, self._access, work, state, building),
            )
        self._in_thread(threads, work, partial(self._looked_up, message, worker, ends))

    def _looked_up(
        self, message: Elaborated, worker: WorkerOffer | None, ends: list[threading.Event], found: LookedUp
    ) -> None:
        job, name = message.id, worker.worker if worker else None
        if job not in self._jobs or (name and not self._scheduler.holds(name, job)):
            return  # meanwhile it was cancelled, or lost with its worker
        if any(end.is_set() for end in ends):  # such a key may be in the cache by now
            return self._look_up(message, worker)
        state = self._jobs[job]
        state.elaborated(message.outcome, worker.node if worker else None, found.asked, found.warnings)
        state.outcomes.update(found.outcomes)
        for warning in state.warnings:
            self._warn_once(warning)
        if state.recorded:
            self._scheduler.submit(job, state.future.gpu, state.priority)
        requests = (asked.request for asked in found.asked if asked.request and not asked.error)
        missing = {request.key: request for request in requests if request.key not in found.outcomes}
        if len(missing) == 1:  # a job that starts again must have no build of its own to report or upload
            missing = {self._awaited_key(request, state): request for request in missing.values()}
        for key in self._scheduler.elaborated(job, missing):
            self._builds[key] = _PendingBuild(state, missing[key], name)
        for key, request in missing.items():
            self._builds[key].timeout = max(self._builds[key].timeout, state.timeout)
            state.again |= request.context != self._builds[key].request.context
            state.again |= key != request.key or not self._builds[key].is_for(state)

    def _awaited_key(self, request: Request, state: JobState) -> str:
        """A build under another of the kernel's keys may leave an entry for this one too."""
        if not self._scheduler.is_building(request.key):
            for alias in filter(self._scheduler.is_building, request.aliases):
                if self._builds[alias].is_for(state) and request.key in self._builds[alias].request.aliases:
                    return alias
        return request.key

    def _in_thread(
        self, threads: ThreadPoolExecutor, work: Callable[[], Any], then: Callable[[Any], None]
    ) -> None:
        """`then` runs on this thread again."""
        try:
            threads.submit(work).add_done_callback(lambda done: self._events.put(lambda: then(done.result())))
        except RuntimeError:  # executors stop with the main thread, which the pool's user may outlive
            self._events.put(partial(then, work()))

    def _published(
        self,
        task: int,
        outcome: Outcome,
        uploaded: messages.Upload | None,
        node: str,
        key_outcome: KeyOutcome,
    ) -> None:
        self._unpublished -= 1
        self._built(task, outcome, node, replace(key_outcome, uploaded=uploaded) if uploaded else key_outcome)

    def _built(self, task: int, outcome: Outcome, node: str | None, key_outcome: KeyOutcome) -> None:
        key, waiters = self._scheduler.built(task)
        self._build_ends.pop(key, threading.Event()).set()
        if waiters:
            self._jobs[waiters[0]].charge(outcome, node)
            del self._builds[key]
        for job in waiters:
            self._jobs[job].outcomes[key] = key_outcome
            tracing.build(self._jobs[job], key, key_outcome)
            if key_outcome.status.ok:  # only the first job has built it
                key_outcome = replace(key_outcome, status=Status.CACHED)

    def _replicated(self, state: JobState, result: Result) -> Result:
        try:
            self.fleet.replicate(
                result.gpu, [path for each in state.outcomes.values() for path in each.entries]
            )
        except Exception as error:
            return replace(
                result, status=Status.FAILED, error=f"The kernel was built, but not replicated: {error}"
            )
        return result


def _resolve(future: JobFuture, result: Result) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
        future.set_result(result)


def _fail(future: Future[Result], error: Exception) -> None:
    with contextlib.suppress(InvalidStateError):
        future.set_exception(error)
