"""Work on many entries at once."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

CHUNK = 250
_THREADS = 4
_PROCESSES = 4  # also on fewer cores, since each waits for the disk at times

_Argument = TypeVar("_Argument")
_Value = TypeVar("_Value")

_adopted: Callable[[int], list[Any]]


def in_threads(
    work: Callable[[_Argument], _Value], tasks: Iterable[_Argument], count: int = _THREADS
) -> Iterator[_Value]:
    """In order, and unlike `Executor.map` with only a few tasks in memory."""
    with ThreadPoolExecutor(count) as threads:
        pending: deque[Future[_Value]] = deque()
        for task in tasks:
            pending.append(threads.submit(work, task))
            if len(pending) > count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def in_forks(work: Callable[[_Argument], _Value], tasks: Sequence[_Argument]) -> Iterator[_Value]:
    """In order. For small files, where threads would spend their time passing the interpreter's lock."""

    def chunk(start: int) -> list[_Value]:
        return [work(task) for task in tasks[start : start + CHUNK]]

    starts, done = range(0, len(tasks), CHUNK), 0
    if len(starts) >= _PROCESSES:
        # Forks may be refused or killed. What they leave is done here, so `work` must bear repeating.
        with contextlib.suppress(OSError, BrokenExecutor), _forks(chunk) as forks:
            for results in forks.map(_do, starts):
                yield from results
                done += len(results)
    yield from map(work, tasks[done:])


@contextlib.contextmanager
def _forks(chunk: Callable[[int], list[Any]]) -> Iterator[ProcessPoolExecutor]:
    others = set(multiprocessing.active_children())
    forks = ProcessPoolExecutor(_PROCESSES, multiprocessing.get_context("fork"), _adopt, (chunk,))
    try:
        yield forks
    finally:
        forks.shutdown(cancel_futures=True)
        for fork in set(multiprocessing.active_children()) - others:  # started before one was refused
            fork.kill()
            fork.join()


def _adopt(chunk: Callable[[int], list[Any]]) -> None:
    global _adopted
    _adopted = chunk
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the caller's to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # how the executor ends the rest when one has died
    threading.Thread(target=_end_with_caller, daemon=True).start()


def _do(start: int) -> list[Any]:
    return _adopted(start)


def _end_with_caller() -> None:
    caller = multiprocessing.parent_process()
    assert caller is not None
    caller.join()
    os._exit(1)
