"""The pool's thread. It feeds events to the scheduler, acts on its decisions, and gathers entries.

submit ─▶ Elaborate ─▶ worker ─▶ Elaborated ─▶ in the cache? ──yes──▶ result
                                                   │ no                 ▲
                          worker ◀─ Build ◀────────┘                    │
                             └────▶ Built ─▶ verify and publish ────────┘
"""

import contextlib
import functools
import itertools
import logging
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from tlpool.adapter import context
from tlpool.cache import notes, publishing
from tlpool.cache.store import Cache, CacheError
from tlpool.core import messages
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Built, Elaborated, KernelRequest, Outcome
from tlpool.core.recording import Recorded
from tlpool.core.request import Request, Usage
from tlpool.dispatch import scheduler
from tlpool.dispatch.job_state import JobFuture, JobState, KeyOutcome
from tlpool.errors import SetupError
from tlpool.fleet import interface
from tlpool.nvcc import cubin
from tlpool.results import Result, Status

PUBLISHERS = 8
MAX_UNPUBLISHED = 256  # with this many builds in memory, workers wait for the cache
SPARE_CODE = 8  # versions of the user's files that a worker keeps when no job needs them
_BURST = 256  # events handled between two rounds of decisions

_RECORDED_CALLBACK = (
    "The kernel was recorded while {} was registered. That changes its binary and not its key, "
    "and a recording holds no code. Build it from a job whose module registers it."
)
log = logging.getLogger("tlpool")


@dataclass(slots=True)
class _PendingBuild:
    owner: JobState
    context: BuildContext
    timeout: float  # that of its most patient job
    running_with: float = 0.0


@dataclass
class _WorkerState:
    offer: interface.WorkerOffer
    code: dict[str, None] = field(default_factory=dict)  # digests, least recently used first


class Dispatcher:
    def __init__(
        self, cache: Cache, make_fleet: Callable[[Callable[[interface.FleetEvent], None]], interface.Fleet]
    ) -> None:
        self._cache = cache
        self._events: queue.SimpleQueue[interface.FleetEvent | Callable[[], object] | None] = (
            queue.SimpleQueue()
        )
        self.fleet = make_fleet(self._events.put)
        self._scheduler = scheduler.Scheduler()
        self._ids = itertools.count()
        self._jobs: dict[int, JobState] = {}
        self._builds: dict[str, _PendingBuild] = {}
        self._keys: dict[int, str] = {}  # of the builds that have been given out
        self._workers: dict[str, _WorkerState] = {}
        self._unpublished = 0
        self._served: set[str] = set()
        self._warned: set[str] = set()
        self._skips_builds = False
        self._publishers = ThreadPoolExecutor(PUBLISHERS, "tlpool-publish")
        self._replicators: ThreadPoolExecutor | None = None
        self._thread = threading.Thread(target=self._run, name="tlpool-dispatch", daemon=True)
        self._thread.start()

    def replicate_results(self) -> None:
        self._replicators = ThreadPoolExecutor(PUBLISHERS, "tlpool-replicate")

    def skip_builds(self) -> None:
        """Only elaborate. Each request is noted in the cache, and counts as cached."""
        self._skips_builds = True

    def submit(self, state: JobState) -> None:
        job = next(self._ids)
        self._events.put(functools.partial(self._accept, job, state))
        state.future.add_done_callback(functools.partial(self._on_done, job))

    def close(self) -> None:
        self._events.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()
        self.fleet.close()
        self._publishers.shutdown()  # what was already built is kept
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
                for job in list(self._jobs):
                    self._abandon(job, error)

    def _handle(self, event: interface.FleetEvent | Callable[[], object]) -> None:
        match event:
            case interface.WorkerOffer():
                self._workers.setdefault(event.worker, _WorkerState(event)).offer = event
                self._served |= event.gpus
                self._scheduler.set_worker(event.worker, event.gpus, event.cores)
            case interface.WorkerLeft():
                self._workers.pop(event.worker, None)
                self._scheduler.remove_worker(event.worker, event.reason, event.blame)
            case interface.NoEligibleNode():
                self._fail_unserved(event)
            case interface.WorkerMessage(worker, news):
                if hasattr(news, "id") and self._scheduler.holds(worker, news.id):
                    self._hear(self._workers[worker].offer, news)
            case _:
                event()

    def _hear(self, worker: interface.WorkerOffer, news: messages.Event) -> None:
        match news:
            case messages.Waiting():
                self._scheduler.mark_waiting(news.id)
            case messages.Lost():
                self._scheduler.lost(news.id, news.reason)
            case Elaborated():
                self._elaborated(news, worker)
            case Built():
                build = self._builds[self._keys[news.id]]
                if news.outcome.status is Status.TIMEOUT and build.timeout > build.running_with:
                    self._scheduler.lost(news.id, "", strikes=0)  # a more patient job has joined
                    return
                if isinstance(build.owner.future.job.kernel, Recorded) and news.outcome.status.ok:
                    news = _if_same_headers(news, build.context, worker.node)
                self._scheduler.delivered(news.id)
                self._unpublished += 1
                self._publishers.submit(self._publish, news, self._keys[news.id], worker.node)

    def _act(self, decision: scheduler.Decision) -> None:
        match decision:
            case scheduler.Assign():
                self._start(decision)
            case scheduler.Stop():
                self.fleet.send(decision.worker, messages.Cancel(decision.task))
            case scheduler.GiveUp(task, key, reason):
                outcome = Outcome(Status.CRASHED, f"The job was lost each time that it ran: {reason}.")
                if key is not None:
                    self._built(task, KeyOutcome(outcome.status, outcome.error), outcome, None)
                elif task in self._jobs:
                    self._elaborated(Elaborated(task, outcome), None)
            case scheduler.Drop():
                self._keys.pop(decision.task, None)
                if not self._scheduler.is_building(decision.key):
                    self._builds.pop(decision.key, None)
            case scheduler.Finish():
                if (state := self._jobs.pop(decision.job, None)) and state.again:
                    state.restart()
                    self._accept(decision.job, state)
                elif state:
                    result = self._with_compiles_named(state.result(self._cache))
                    if self._replicators:
                        self._replicators.submit(self._replicate, state, result)
                    else:
                        _resolve(state.future, result)

    def _accept(self, job: int, state: JobState) -> None:
        self._jobs[job] = state
        self._scheduler.submit(job, state.future.gpu, state.priority)
        if isinstance(recorded := state.future.job.kernel, Recorded):
            self._elaborated(Elaborated(job, Outcome(Status.BUILT), (self._asked(recorded, state),)), None)

    def _asked(self, recorded: Recorded, state: JobState) -> KernelRequest:
        request = recorded.kernel.request
        if request.callbacks:
            return KernelRequest(request, _RECORDED_CALLBACK.format(request.callbacks[0]))
        here = context.recorded(request, state.call.context.env)
        if self.fleet.ships_code:  # the nodes' nvcc counts, and the caller may have another
            here = msgspec.structs.replace(here, nvcc=None)
        if objection := state.submission.destination.objection(recorded.kernel.cache_dir):
            self._warn(objection)  # only a warning, since that may be another machine's folder
        return KernelRequest(msgspec.structs.replace(request, context=here))

    def _on_done(self, job: int, future: Future[Result]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
            self._events.put(functools.partial(self._cancel, job))

    def _cancel(self, job: int) -> JobState | None:
        self._scheduler.cancel(job)
        return self._jobs.pop(job, None)

    def _abandon(self, job: int, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self._jobs[job].future.set_exception(error)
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
        order: messages.Command
        if run.key is None:
            state = self._jobs[run.task]
            order = messages.Elaborate(run.task, run.priority, state.timeout, state.call)
        else:
            build = self._builds[run.key]
            state, build.running_with, self._keys[run.task] = build.owner, build.timeout, run.key
            note = publishing.note_of(self._cache, run.key)
            if note is None:
                if run.parked is not None:  # or the worker would hold its batches for this kernel
                    self.fleet.send(run.worker, messages.Cancel(run.parked))
                failure = Outcome(Status.FAILED, f"The cache {self._cache.root} was cleared during the run.")
                self._built(run.task, KeyOutcome(failure.status, failure.error), failure, None)
                return
            order = messages.Build(
                run.task, run.priority, build.timeout, state.call, note.request, run.parked
            )
        if state.code:
            self._send_code(run.worker, state.code)
        self.fleet.send(run.worker, order)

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

    def _elaborated(self, news: Elaborated, worker: interface.WorkerOffer | None) -> None:
        state = self._jobs[news.id]
        state.charge(news.outcome, worker.node if worker else None)
        state.failure = None if news.outcome.status.ok else news.outcome
        for line in news.outcome.log.splitlines():
            if line.startswith(messages.WARNING_MARK):
                self._warn(line.removeprefix(messages.WARNING_MARK))
        missing = {}
        for asked in news.asked:
            asked = self._vetted(asked, state)
            state.note(asked)
            if asked.request and not asked.error:
                if worker and worker.foreign_paths:
                    self._warn_of_paths(state, asked, worker)
                if ending := self._look_up(asked.request, state.future.gpu):
                    state.endings[asked.request.key] = ending
                else:
                    missing[asked.request.key] = asked.request.context
        for key in self._scheduler.elaborated(news.id, missing):
            self._builds[key] = _PendingBuild(state, missing[key], state.timeout)
        for key in missing:
            self._builds[key].timeout = max(self._builds[key].timeout, state.timeout)
            state.again |= missing[key] != self._builds[key].context

    def _vetted(self, asked: KernelRequest, state: JobState) -> KernelRequest:
        """With an error, if the program would not get this kernel though it were built."""
        if asked.request is None or asked.error:
            return asked
        destination, origin = state.submission.destination, state.call.origin
        if origin.linked and origin.file and asked.request.holds(origin.file):
            self._warn(
                f"A kernel's key holds the path {origin.file}, as `T.device_assert` puts it there. A program "
                f"that imports the file through a symbolic link, as {origin.linked}, will miss it."
            )
        error = destination.objection(asked.cache_dir)
        if error and destination.is_named:
            self._warn(error)
            error = None
        return msgspec.structs.replace(asked, error=error or state.submission.conflict(asked.request))

    def _look_up(self, request: Request, gpu: str) -> KeyOutcome | None:
        """None if the request has to wait for a build."""
        if self._scheduler.is_building(request.key):
            return None
        try:
            path = self._cache.find(request.entry, request.context)
            note = notes.read(self._cache, request.key) if path else None
            if path:
                publishing.publish_aliases(self._cache, request, request.context)
                self._cache.make_tilelangs_folders(request.entry)
            if unwritable := self._cache.unwritable:
                if not path or self._cache.missing_folder(request.entry):
                    return KeyOutcome(Status.FAILED, unwritable)
                return KeyOutcome(
                    Status.CACHED, None, path, note.usage if note else _usage(path), request=request
                )
            if note is None:
                note = notes.Note(notes.FORMAT_VERSION, gpu, request, _usage(path) if path else Usage())
                notes.write(self._cache, note)
        except CacheError as error:
            return KeyOutcome(Status.FAILED, str(error))
        return KeyOutcome(Status.CACHED, None, path, note.usage) if path or self._skips_builds else None

    def _publish(self, news: Built, key: str, node: str) -> None:
        """Runs on a publisher's thread, since syncing files is slow."""
        ending = KeyOutcome(news.outcome.status, news.outcome.error, rejected=news.outcome.rejected)
        if news.outcome.status.ok:
            try:
                ending = KeyOutcome(
                    Status.BUILT, None, publishing.publish(self._cache, key, news), news.usage
                )
            except Exception as error:
                ending = KeyOutcome(Status.FAILED, str(error))
        self._events.put(functools.partial(self._published, news.id, ending, news.outcome, node))

    def _published(self, task: int, ending: KeyOutcome, outcome: Outcome, node: str) -> None:
        self._unpublished -= 1
        self._built(task, ending, outcome, node)

    def _built(self, task: int, ending: KeyOutcome, outcome: Outcome, node: str | None) -> None:
        key, waiters = self._scheduler.built(task)
        self._keys.pop(task, None)
        for job in waiters:
            first = job == waiters[0]
            if first:
                self._jobs[job].charge(outcome, node)
                del self._builds[key]
            self._jobs[job].endings[key] = (
                ending if first or not ending.status.ok else replace(ending, status=Status.CACHED)
            )

    def _replicate(self, state: JobState, result: Result) -> None:
        paths = [os.path.join(*end.path.parts[-4:]) for end in state.endings.values() if end.path]
        built = (notes.read(self._cache, key) for key, end in state.endings.items() if end.path)
        paths += [alias for note in built if note for alias in note.request.alias_entries]
        try:
            self.fleet.replicate(result.gpu, paths)
        except Exception as error:
            result = replace(
                result, status=Status.FAILED, error=f"The kernel was built, but not replicated: {error}"
            )
        _resolve(state.future, result)

    def _with_compiles_named(self, result: Result) -> Result:
        for line in result.log.splitlines():
            if line.startswith("Import-time kernel "):
                self._warn(line)
        for artifact in result.artifacts:
            if artifact.compile_remains:
                warning = (
                    f"A compile remains for the CuTeDSL kernel {artifact.name} on {result.gpu}: "
                    "its entry has no cubin, so its first launch makes one."
                )
                self._warn(warning)
                result = replace(result, log=f"{result.log}{warning}\n")
        return result

    def _warn_of_paths(self, state: JobState, asked: KernelRequest, worker: interface.WorkerOffer) -> None:
        assert asked.request is not None
        for path in worker.foreign_paths:
            if asked.request.holds(path):
                warning = (
                    f"A kernel's key holds the install path {path} of node {worker.node}. Machines that "
                    "install the library elsewhere will miss it. Install it at one path everywhere."
                )
                state.log += warning + "\n"
                self._warn(warning)

    def _warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            log.warning(warning)


def _if_same_headers(news: Built, asked: BuildContext, node: str) -> Built:
    """A recording is built with the headers of its node."""
    if not (reasons := asked.differences(news.context)):
        return news
    error = f"This machine and node {node} differ in {reasons[0].partition(': ')[0]}. Make them match."
    return Built(news.id, msgspec.structs.replace(news.outcome, status=Status.FAILED, error=error))


def _usage(entry: Path) -> Usage:
    """Of an entry that another program built. Only lowering it would tell more."""
    with contextlib.suppress(OSError):
        for file in (*entry.glob("*.cubin"), *entry.glob("*.so")):
            return Usage(cubin.usage(file.read_bytes()).registers)
    return Usage()


def _resolve(future: JobFuture, result: Result) -> None:
    with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
        future.set_result(result)
