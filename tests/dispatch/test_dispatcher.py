"""The dispatcher between a scripted fleet and a real cache."""

import queue
import threading
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support import caches
from tlpool import Job, Pool, Result
from tlpool.cache.store import Cache
from tlpool.core import gpus, messages, recording
from tlpool.core.messages import Elaborated, KernelRequest, Outcome
from tlpool.dispatch import remote_access
from tlpool.dispatch.dispatcher import Dispatcher
from tlpool.dispatch.executor import Executor, JobGroup
from tlpool.dispatch.job_state import JobFuture
from tlpool.fleet.interface import WorkerLeft, WorkerMessage, WorkerOffer
from tlpool.pool import executor_of
from tlpool.results import Status

FIRST, SECOND, _ = (kernel.request for kernel in recording.read(caches.SAMPLES / "v1.tlrec"))
ONE, OTHER = replace(FIRST, aliases=(SECOND.key,)), replace(SECOND, aliases=(FIRST.key,))  # one kernel
WELL = Outcome(Status.BUILT)


class Script:
    """Stands for the workers: a test reads what they are sent, and answers for them."""

    def __init__(self, folder):
        self.sent, self.cache = queue.SimpleQueue(), Cache([folder])
        self.cache.open()
        self.executor = Executor(self.cache, Dispatcher(self._fleet), 60, {}, True)
        self.join("a")

    def _fleet(self, emit):
        self.emit = emit
        idle = dict.fromkeys(["admit", "note_demand", "close"], lambda *_: None)
        return SimpleNamespace(ships_code=False, send=lambda *pair: self.sent.put(pair), **idle)

    def join(self, worker):
        self.emit(WorkerOffer(worker, worker, frozenset(["cpu"]), 2))

    def next(self, kind):
        while not isinstance((pair := self.sent.get(timeout=30))[1], kind):
            pass
        return pair

    def job(self, *requests, priority=0):
        (future,) = self.executor.submit(
            [JobGroup([Job("kernels:any")], gpus.resolve("cpu"))], None, priority
        )
        self.elaborate(*requests)
        return future

    def elaborate(self, *requests):
        worker, command = self.next(messages.Elaborate)
        self.emit(WorkerMessage(worker, Elaborated(command.id, WELL, tuple(map(KernelRequest, requests)))))

    def deliver(self, build):
        entry = replace(caches.kernel("a"), path=build.request.entry)
        self.emit(WorkerMessage("a", messages.Built(build.id, WELL, (entry,))))

    def stall(self, request):
        """Holds up the lookups of one key, as a shared file system may."""
        began, go_on, find = threading.Event(), threading.Event(), self.cache.find

        def slow(path, *rest):
            if path == request.entry:
                began.set()
                assert go_on.wait(30)
            return find(path, *rest)

        self.cache.find = slow
        return began, go_on


@pytest.fixture
def script(cache):
    yield (made := Script(cache))
    made.executor.close(cancel=True)


def test_a_slow_lookup_holds_up_no_other_job(script):
    began, go_on = script.stall(FIRST)
    script.job(FIRST)
    assert began.wait(30)
    script.job(SECOND)
    assert script.next(messages.Build)[1].request.key == SECOND.key
    go_on.set()
    assert script.next(messages.Build)[1].request.key == FIRST.key


def test_a_carried_header_whose_path_cannot_be_looked_at_here_is_no_error(script):
    kernel, path = recording.read(caches.SAMPLES / "v2.tlrec")[0], f"/{'x' * 300}/a.h"
    request = replace(kernel.request, compile_flags=[f"-include {path}"])
    recorded = recording.Recorded(caches.RECORDING, replace(kernel, request=request, headers={path: b""}))
    script.emit(WorkerOffer("a", "a", frozenset(["H100"]), 2))
    list(script.executor.submit([JobGroup([Job(recorded)], kernel.gpu)]))
    assert path in script.next(messages.Build)[1].request.context.headers


def test_a_job_whose_worker_is_lost_during_its_lookup_runs_again(script):
    began, go_on = script.stall(FIRST)
    script.job(FIRST)
    assert began.wait(30)
    script.emit(WorkerLeft("a", "it died"))
    script.join("b")
    go_on.set()
    script.elaborate(SECOND)
    worker, build = script.next(messages.Build)
    assert (worker, build.request.key) == ("b", SECOND.key)


def test_a_key_whose_build_ends_during_a_lookup_is_looked_up(script):
    earlier = script.job(FIRST)
    _, build = script.next(messages.Build)
    began, go_on = script.stall(SECOND)
    script.job(FIRST, SECOND)
    assert began.wait(30)
    script.deliver(build)
    assert earlier.result(30).status == "built"
    go_on.set()
    assert script.next(messages.Build)[1].request.key == SECOND.key


def test_a_kernel_that_is_being_built_under_its_other_key_is_waited_for(script):
    earlier = script.job(ONE)
    _, build = script.next(messages.Build)
    later = script.job(OTHER)
    script.next(messages.Cancel)  # of the child that would have lowered it
    script.deliver(build)
    script.elaborate(OTHER)
    assert (earlier.result(30).status, later.result(30).status) == ("built", "cached")
    assert later.result().artifacts[0].path == script.cache.root / SECOND.entry


@pytest.mark.parametrize("requests", [(FIRST,), (FIRST, SECOND)])
def test_tir_goes_only_to_a_worker_that_lacks_it(script, requests):
    script.job(*requests)
    builds = [script.next(messages.Build)[1] for _ in requests]
    assert {build.request.tir + build.request.script for build in builds} == {b""}
    for _ in range(8):  # more than a task's attempts
        script.emit(WorkerMessage("a", messages.Lost(builds[0].id, "it was forgotten", blame=False)))
        assert script.next(messages.Build)[1].request == FIRST
    script.emit(WorkerLeft("a", "it died"))
    script.join("b")
    assert {script.next(messages.Build)[1].request.tir for _ in requests} == {each.tir for each in requests}


def test_a_key_that_is_built_from_start_to_end_during_a_lookup_is_not_built_again(script):
    began, go_on = script.stall(SECOND)
    later = script.job(FIRST, SECOND)
    assert began.wait(30)
    earlier = script.job(FIRST)
    for request, then in ((FIRST, lambda: (earlier.result(30), go_on.set())), (SECOND, lambda: None)):
        _, build = script.next(messages.Build)
        assert build.request.key == request.key
        script.deliver(build)
        then()
    assert [artifact.status for artifact in later.result(30).artifacts] == ["cached", "built"]


def test_the_cache_is_used_though_the_executors_have_stopped(script):
    """Python stops them when the main thread ends, and other threads may go on."""
    script.executor.dispatcher._readers.shutdown()
    script.executor.dispatcher._publishers.shutdown()
    future = script.job(FIRST)
    entry = replace(caches.kernel("a"), path=FIRST.entry)
    script.emit(WorkerMessage("a", messages.Built(script.next(messages.Build)[1].id, WELL, (entry,))))
    assert future.result(30).status == "built"


def test_ctrl_c_cancels_the_jobs_before_the_callback_gets_the_rest(cache, monkeypatch):
    futures, seen = [JobFuture(Job("kernels:any"), "cpu") for _ in range(3)], []
    for future in futures[:2]:
        future.set_result(Result(job=future.job, gpu="cpu", status=Status.CACHED))

    def on_result(result):
        seen.append(futures[2].cancelled())
        if len(seen) == 1:
            raise KeyboardInterrupt

    with Pool("cpu", cache) as pool, pytest.raises(KeyboardInterrupt):
        monkeypatch.setattr(executor_of(pool), "submit", lambda *_: futures)
        pool.warm([], on_result=on_result)
    assert seen == [False, True]


def test_a_build_that_a_worker_holds_is_promoted_for_a_more_urgent_job(script):
    script.job(FIRST, priority=-1)
    worker, build = script.next(messages.Build)
    script.job(FIRST, priority=1)
    assert script.next(messages.Promote) == (worker, messages.Promote(build.id, 1))


def test_a_job_that_asks_under_both_keys_while_one_is_being_built_ends(script):
    earlier = script.job(ONE)
    _, build = script.next(messages.Build)
    later = script.job(OTHER, ONE)
    script.deliver(script.next(messages.Build)[1])
    script.deliver(build)
    assert earlier.result(30).ok and [each.ok for each in later.result(30).artifacts] == [True, True]


def test_a_job_with_a_build_of_its_own_does_not_start_again_for_another_key(script):
    """It would call that build cached and not upload it, and two whose builds fail could take turns."""
    third = replace(FIRST, key="3" * 64, entry=FIRST.entry.replace(FIRST.key, "3" * 64))
    script.job(ONE)
    _, build = script.next(messages.Build)
    later = script.job(third, OTHER)
    for each in [script.next(messages.Build)[1] for _ in range(2)] + [build]:
        script.deliver(each)
    assert later.result(30).artifacts[0].status == "built"


def test_a_build_that_leaves_no_entry_for_this_key_is_not_waited_for(script):
    script.job(FIRST)
    script.next(messages.Build)
    script.job(OTHER)
    assert script.next(messages.Build)[1].request.key == OTHER.key


@pytest.mark.parametrize("status", [Status.FAILED, Status.TIMEOUT, Status.CRASHED])
def test_a_job_builds_for_itself_when_the_build_under_its_other_key_ends_badly(script, status):
    earlier = script.job(ONE)
    _, build = script.next(messages.Build)
    later = script.job(OTHER)
    script.next(messages.Cancel)
    script.emit(WorkerMessage("a", messages.Built(build.id, Outcome(status, "no"))))
    script.elaborate(OTHER)
    script.deliver(script.next(messages.Build)[1])
    assert (earlier.result(30).status, later.result(30).status) == (status, "built")


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_bug_in_the_last_steps_of_a_job_fails_it(script, monkeypatch, in_thread):
    monkeypatch.setattr(remote_access, "to_push", lambda _: ["an entry"] if in_thread else 1 / 0)
    monkeypatch.setattr(remote_access, "push", lambda *_: 1 / 0)
    job = script.job(FIRST)
    script.deliver(script.next(messages.Build)[1])
    assert isinstance(job.exception(30), ZeroDivisionError)
