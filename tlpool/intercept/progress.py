"""Telling the launcher how far a program under a simulated GPU gets, and what is invented for it."""

import atexit
import builtins
import functools
import multiprocessing
import os
import sys
import threading
import traceback
import unittest
from typing import Any, NoReturn

from tlpool.adapter.simulated_gpu import invented
from tlpool.adapter.simulated_gpu.frames import is_the_programs
from tlpool.intercept import expected_errors, policies
from tlpool.intercept.boot import assertions
from tlpool.process import coverage
from tlpool.process.coverage import Invention, PartEvent, PartKind, Site
from tlpool.process.session import Notice
from tlpool.results import headline

_MAX_CAUSE = 200

runs_tests = False  # then the tests are counted, and the exit status says no more than they do
test: str | None = None  # the one that is running
_exits: list[tuple[SystemExit, Site]] = []


def tell(kind: PartKind, name: str, state: Any, cause: Site | None = None) -> None:
    policies.tell(Notice.COVERAGE, coverage.encode(PartEvent(kind, name, state, cause)))


def cause_of(error: BaseException) -> Site:
    """At the innermost line that is not in torch or the like."""
    frames = list(traceback.walk_tb(error.__traceback__))
    text = f"{type(error).__name__}: {headline(str(error).strip())}"[:_MAX_CAUSE].removesuffix(": ")
    for frame, line in reversed([each for each in frames if is_the_programs(each[0])] or frames):
        return Site(text, frame.f_code.co_filename, line)
    return Site(text)


@functools.cache
def install() -> None:
    invented.on_invented = _tell_invented
    vars(builtins)[assertions.GOES_ON] = _goes_on
    is_helper = "from multiprocessing.forkserver" in " ".join(sys.orig_argv)
    if not is_helper and not multiprocessing.current_process().daemon:
        _tell_process("expected")
        atexit.register(_at_exit)
    expected_errors.watch(vars(unittest.case)["_AssertRaisesContext"])
    _watch_errors()
    _watch_children()


@functools.cache
def _tell_invented(what: str, file: str, line: int) -> None:
    policies.tell(Notice.COVERAGE, coverage.encode(Invention(Site(what, file, line))))


def _goes_on() -> bool:
    if expected_errors.waiting:
        return False
    if invented.count and (error := sys.exception()):
        site = cause_of(error)
        _tell_invented("an assertion, which failed and was passed over", site.file, site.line)
    return bool(invented.count)


def _tell_process(state: str, cause: Site | None = None) -> None:
    tell("process", f"process {os.getpid()}", state, cause)


def _at_exit() -> None:
    for error, site in _exits:
        was_not_caught = error.__traceback__ and error.__traceback__.tb_frame.f_back is None
        if was_not_caught and not runs_tests:
            _tell_process("stopped", site)
    _tell_process("ended")


def _watch_errors() -> None:
    stock_hook, make_thread_hook = sys.excepthook, vars(threading)["_make_invoke_excepthook"]

    def hook(kind: Any, error: BaseException, trace: Any) -> None:
        _tell_process("stopped", cause_of(error))
        stock_hook(kind, error, trace)

    def thread_hook(stock: Any, thread: threading.Thread) -> None:
        """pytest replaces `threading.excepthook`, and only warns."""
        if isinstance(error := sys.exc_info()[1], Exception):
            if test:
                tell("test", test, "stopped", cause_of(error))
            else:
                _tell_process("stopped", cause_of(error))
        stock(thread)

    def leave(status: Any = None, /) -> NoReturn:
        error, frame = SystemExit(status), sys._getframe(1)
        site = Site(f"sys.exit({status!r})"[:_MAX_CAUSE], frame.f_code.co_filename, frame.f_lineno)
        _exits[:] = [(error, site)] if status else []
        raise error

    sys.excepthook, sys.exit = hook, leave
    vars(threading)["_make_invoke_excepthook"] = lambda: functools.partial(thread_hook, make_thread_hook())


def _watch_children() -> None:
    """`multiprocessing` catches a child's error itself, and a forked child runs no exit handler."""
    base: Any = multiprocessing.process.BaseProcess
    stock = base._bootstrap

    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        def run(stock_run: Any = process.run) -> None:
            try:
                stock_run()
            except BaseException as error:
                if not isinstance(error, SystemExit) or error.code:
                    _tell_process("stopped", cause_of(error))
                raise

        _tell_process("ended" if process.daemon else "expected")  # its parent ends a daemon at any time
        process.run = run
        try:
            return stock(process, *args, **kwargs)
        finally:
            _tell_process("ended")

    base._bootstrap = bootstrap
