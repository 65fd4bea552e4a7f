"""Running the collected tests in forks of pytest's process, which share its imports."""

import collections
import contextlib
import multiprocessing
import os
import sys
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import Any, NoReturn

import pytest
from _pytest.runner import runtestprotocol

from tlpool.intercept import progress
from tlpool.process import coverage, system


@dataclass
class _Fork:
    pid: int
    # The test that it runs, and the next, which tells pytest what fixtures to keep.
    given: collections.deque[int] = field(default_factory=collections.deque)
    is_ending: bool = False  # it was told that no test follows, though a crash may return one to the queue


class _Reporting:
    """In a fork: sends each test's reports to the process that shows them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        serialize = item.config.hook.pytest_report_to_serializable
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        self._connection.send([serialize(config=item.config, report=each) for each in reports])
        return True


def run(session: pytest.Session, count: int) -> None:
    """A test that crashes its fork fails alone."""
    if factory := getattr(session.config, "_tmp_path_factory", None):
        factory.getbasetemp()  # or each fork would make it, and empty it
    waiting = collections.deque(range(len(session.items)))
    forks: dict[Connection, _Fork] = {}

    def give(connection: Connection) -> None:
        fork = forks[connection]
        fork.is_ending |= not waiting
        index = None if fork.is_ending else waiting.popleft()
        fork.given.extend([] if index is None else [index])
        with contextlib.suppress(OSError):  # its end is seen below
            connection.send(index)

    try:
        while waiting or forks:
            started = [_start(session, forks) for _ in range(min(count - len(forks), len(waiting)))]
            for connection in started * 2:
                give(connection)
            ready: Any = wait(list(forks))
            for connection in ready:
                fork = forks[connection]
                try:
                    reports = connection.recv()
                except (EOFError, OSError):
                    status = os.waitstatus_to_exitcode(os.waitpid(forks.pop(connection).pid, 0)[1])
                    connection.close()
                    if fork.given:
                        _report_crash(session.items[fork.given.popleft()], status)
                    waiting.extendleft(fork.given)
                else:
                    give(connection)
                    hook, config = session.config.hook.pytest_report_from_serializable, session.config
                    _show(session.items[fork.given.popleft()], [hook(config=config, data=x) for x in reports])
    finally:
        for fork in forks.values():
            system.kill(fork.pid)
            os.waitpid(fork.pid, 0)


def _start(session: pytest.Session, forks: dict[Connection, _Fork]) -> Connection:
    ours, theirs = multiprocessing.Pipe()
    sys.stdout.flush()
    if not (pid := os.fork()):
        _work(session, theirs)
    theirs.close()
    forks[ours] = _Fork(pid)
    return ours


def _work(session: pytest.Session, connection: Connection) -> NoReturn:
    status = 1
    try:
        system.die_with_parent()
        os.register_at_fork(after_in_child=connection.close)  # a test's child must not hide this one's end
        os.environ["OMP_NUM_THREADS"] = "1"
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # a fork after a threaded op hangs at its next one
        plugins = session.config.pluginmanager
        if capture := plugins.get_plugin("capturemanager"):  # its files are shared with the other forks
            capture.stop_global_capturing()
            capture.start_global_capturing()
            capture.suspend_global_capture()
        plugins.register(_Reporting(connection))
        index = connection.recv()
        while index is not None:
            item, index = session.items[index], connection.recv()
            following = None if index is None else session.items[index]
            item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        with contextlib.suppress(Exception):
            sys.stdout.flush()
        os._exit(status)


def _show(item: pytest.Item, reports: list[pytest.TestReport]) -> None:
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)


def _report_crash(item: pytest.Item, status: int) -> None:
    cause = f"The test's process {coverage.ending(status)}."
    progress.tell(
        "test", item.nodeid, "stopped", coverage.Site(cause, str(item.path), (item.location[1] or 0) + 1)
    )
    progress.tell("test", item.nodeid, "ended")
    _show(item, [pytest.TestReport(item.nodeid, item.location, {}, "failed", cause, "call")])
