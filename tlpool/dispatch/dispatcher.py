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
from tlpool.core.messages import Asked, Built, Elaborated, Outcome
from tlpool.core.recording import Recorded
from tlpool.core.request import Request, Usage
from tlpool.dispatch import scheduler
from tlpool.dispatch.job_state import Ending, JobFuture, Ledger
from tlpool.errors import SetupError
from tlpool.fleet import local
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
class _Build:
    owner: Ledger
    context: BuildContext
    timeout: float  # that of its most patient job
    running_with: float = 0.0


@dataclass
class _Worker:
    offer: local.Offer
    code: dict[str, None] = field(default_factory=dict)  # digests, least recently used first


class Dispatcher:
    def __init__(
        self, cache: Cache, make_fleet: Callable[[Callable[[local.Event], None]], local.Fleet]
    ) -> None:
        self._cache = cache
        self._events: queue.SimpleQueue[local.Event | Callable[[], object] | None] = queue.SimpleQueue()
        self.fleet = make_fleet(self._events.put)
        self._scheduler = scheduler.Scheduler()
        self._ids = itertools.count()
        self._jobs: dict[int, Ledger] = {}
        self._builds: dict[str, _Build] = {}
        self._keys: dict[int, str] = {}  # of the builds that have been given out
        self._workers: dict[str, _Worker] = {}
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

    def submit(self, ledger: Ledger) -> None:
        job = next(self._ids)
        self._events.put(functools.partial(self._accept, job, ledger))
        ledger.future.add_done_callback(functools.partial(self._on_done, job))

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

    def _handle(self, event: local.Event | Callable[[], object]) -> None:
        match event:
            case local.Offer():
                self._workers.setdefault(event.worker, _Worker(event)).offer = event
                self._served |= event.gpus
                self._scheduler.set_worker(event.worker, event.gpus, event.cores)
            case local.Left():
                self._workers.pop(event.worker, None)
                self._scheduler.remove_worker(event.worker, event.reason, event.blame)
            case local.Stranded():
                self._strand(event)
            case local.Heard(worker, news):
                if hasattr(news, "id") and self._scheduler.holds(worker, news.id):
                    self._hear(self._workers[worker].offer, news)
            case _:
                event()

    def _hear(self, worker: local.Offer, news: messages.News) -> None:
        match news:
            case messages.SetAside():
                self._scheduler.set_aside(news.id)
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
            case scheduler.Run():
                self._start(decision)
            case scheduler.Stop():
                self.fleet.send(decision.worker, messages.Cancel(decision.task))
            case scheduler.GiveUp(task, key, reason):
                outcome = Outcome(Status.CRASHED, f"The job was lost each time that it ran: {reason}.")
                if key is not None:
                    self._built(task, Ending(outcome.status, outcome.error), outcome, None)
                elif task in self._jobs:
                    self._elaborated(Elaborated(task, outcome), None)
            case scheduler.Drop():
                self._keys.pop(decision.task, None)
                if not self._scheduler.is_building(decision.key):
                    self._builds.pop(decision.key, None)
            case scheduler.Finish():
                if (ledger := self._jobs.pop(decision.job, None)) and ledger.again:
                    ledger.restart()
                    self._accept(decision.job, ledger)
                elif ledger:
                    result = self._with_compiles_named(ledger.result(self._cache))
                    if self._replicators:
                        self._replicators.submit(self._replicate, ledger, result)
                    else:
                        _resolve(ledger.future, result)

    def _accept(self, job: int, ledger: Ledger) -> None:
        self._jobs[job] = ledger
        self._scheduler.submit(job, ledger.future.gpu, ledger.priority)
        if isinstance(recorded := ledger.future.job.kernel, Recorded):
            self._elaborated(Elaborated(job, Outcome(Status.BUILT), (self._asked(recorded, ledger),)), None)

    def _asked(self, recorded: Recorded, ledger: Ledger) -> Asked:
        request = recorded.kernel.request
        if request.callbacks:
            return Asked(request, _RECORDED_CALLBACK.format(request.callbacks[0]))
        here = context.recorded(request, ledger.call.context.env)
        if self.fleet.ships_code:  # the nodes' nvcc counts, and the caller may have another
            here = msgspec.structs.replace(here, nvcc=None)
        if objection := ledger.submission.destination.objection(recorded.kernel.cache_dir):
            self._warn(objection)  # only a warning, since that may be another machine's folder
        return Asked(msgspec.structs.replace(request, context=here))

    def _on_done(self, job: int, future: Future[Result]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
            self._events.put(functools.partial(self._cancel, job))

    def _cancel(self, job: int) -> Ledger | None:
        self._scheduler.cancel(job)
        return self._jobs.pop(job, None)

    def _abandon(self, job: int, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self._jobs[job].future.set_exception(error)
        with contextlib.suppress(KeyError):
            self._cancel(job)

    def _strand(self, event: local.Stranded) -> None:
        for job, ledger in list(self._jobs.items()):
            if ledger.future.gpu != event.gpu:
                continue
            if event.gpu not in self._served:
                self._abandon(job, SetupError(event.reason))
            else:  # in mid-run, what was built deserves a report
                self._cancel(job)
                _resolve(
                    ledger.future,
                    Result(job=ledger.future.job, gpu=event.gpu, status=Status.FAILED, error=event.reason),
                )

    def _start(self, run: scheduler.Run) -> None:
        if not self._scheduler.holds(run.worker, run.task):  # overtaken by a later event of the same round
            if run.parked is not None:
                self.fleet.send(run.worker, messages.Cancel(run.parked))
            return
        order: messages.Order
        if run.key is None:
            ledger = self._jobs[run.task]
            order = messages.Elaborate(run.task, run.priority, ledger.timeout, ledger.call)
        else:
            build = self._builds[run.key]
            ledger, build.running_with, self._keys[run.task] = build.owner, build.timeout, run.key
            note = publishing.note_of(self._cache, run.key)
            if note is None:
                if run.parked is not None:  # or the worker would hold its batches for this kernel
                    self.fleet.send(run.worker, messages.Cancel(run.parked))
                failure = Outcome(Status.FAILED, f"The cache {self._cache.root} was cleared during the run.")
                self._built(run.task, Ending(failure.status, failure.error), failure, None)
                return
            order = messages.Build(
                run.task, run.priority, build.timeout, ledger.call, note.request, run.parked
            )
        if ledger.code:
            self._send_code(run.worker, ledger.code)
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
            needed = {ledger.code.digest for ledger in owners if ledger.code}
            for digest in [digest for digest in held if digest not in needed][:-SPARE_CODE]:
                del held[digest]
                self.fleet.send(worker, messages.Forget(digest))

    def _elaborated(self, news: Elaborated, worker: local.Offer | None) -> None:
        ledger = self._jobs[news.id]
        ledger.charge(news.outcome, worker.node if worker else None)
        ledger.failure = None if news.outcome.status.ok else news.outcome
        for line in news.outcome.log.splitlines():
            if line.startswith(messages.WARNING_MARK):
                self._warn(line.removeprefix(messages.WARNING_MARK))
        missing = {}
        for asked in news.asked:
            asked = self._vetted(asked, ledger)
            ledger.note(asked)
            if asked.request and not asked.error:
                if worker and worker.foreign_paths:
                    self._warn_of_paths(ledger, asked, worker)
                if ending := self._look_up(asked.request, ledger.future.gpu):
                    ledger.endings[asked.request.key] = ending
                else:
                    missing[asked.request.key] = asked.request.context
        for key in self._scheduler.elaborated(news.id, missing):
            self._builds[key] = _Build(ledger, missing[key], ledger.timeout)
        for key in missing:
            self._builds[key].timeout = max(self._builds[key].timeout, ledger.timeout)
            ledger.again |= missing[key] != self._builds[key].context

    def _vetted(self, asked: Asked, ledger: Ledger) -> Asked:
        """With an error, if the program would not get this kernel though it were built."""
        if asked.request is None or asked.error:
            return asked
        destination, origin = ledger.submission.destination, ledger.call.origin
        if origin.linked and origin.file and asked.request.holds(origin.file):
            self._warn(
                f"A kernel's key holds the path {origin.file}, as `T.device_assert` puts it there. A program "
                f"that imports the file through a symbolic link, as {origin.linked}, will miss it."
            )
        error = destination.objection(asked.cache_dir)
        if error and destination.is_named:
            self._warn(error)
            error = None
        return msgspec.structs.replace(asked, error=error or ledger.submission.conflict(asked.request))

    def _look_up(self, request: Request, gpu: str) -> Ending | None:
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
                    return Ending(Status.FAILED, unwritable)
                return Ending(
                    Status.CACHED, None, path, note.usage if note else _usage(path), request=request
                )
            if note is None:
                note = notes.Note(notes.FORMAT_VERSION, gpu, request, _usage(path) if path else Usage())
                notes.write(self._cache, note)
        except CacheError as error:
            return Ending(Status.FAILED, str(error))
        return Ending(Status.CACHED, None, path, note.usage) if path or self._skips_builds else None

    def _publish(self, news: Built, key: str, node: str) -> None:
        """Runs on a publisher's thread, since syncing files is slow."""
        ending = Ending(news.outcome.status, news.outcome.error, rejected=news.outcome.rejected)
        if news.outcome.status.ok:
            try:
                ending = Ending(Status.BUILT, None, publishing.publish(self._cache, key, news), news.usage)
            except Exception as error:
                ending = Ending(Status.FAILED, str(error))
        self._events.put(functools.partial(self._published, news.id, ending, news.outcome, node))

    def _published(self, task: int, ending: Ending, outcome: Outcome, node: str) -> None:
        self._unpublished -= 1
        self._built(task, ending, outcome, node)

    def _built(self, task: int, ending: Ending, outcome: Outcome, node: str | None) -> None:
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

    def _replicate(self, ledger: Ledger, result: Result) -> None:
        paths = [os.path.join(*end.path.parts[-4:]) for end in ledger.endings.values() if end.path]
        built = (notes.read(self._cache, key) for key, end in ledger.endings.items() if end.path)
        paths += [alias for note in built if note for alias in note.request.alias_entries]
        try:
            self.fleet.replicate(result.gpu, paths)
        except Exception as error:
            result = replace(
                result, status=Status.FAILED, error=f"The kernel was built, but not replicated: {error}"
            )
        _resolve(ledger.future, result)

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

    def _warn_of_paths(self, ledger: Ledger, asked: Asked, worker: local.Offer) -> None:
        assert asked.request is not None
        for path in worker.foreign_paths:
            if asked.request.holds(path):
                warning = (
                    f"A kernel's key holds the install path {path} of node {worker.node}. Machines that "
                    "install the library elsewhere will miss it. Install it at one path everywhere."
                )
                ledger.log += warning + "\n"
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
