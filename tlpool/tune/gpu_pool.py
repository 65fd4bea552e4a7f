"""The GPUs of one sweep: a thread for each, all taking tasks from one queue."""

import itertools
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tlpool.core import retry
from tlpool.core.gpus import Profile
from tlpool.core.measurement import Card
from tlpool.errors import log
from tlpool.fleet.gpu_connection import is_of_type
from tlpool.process.handle import WorkerGone
from tlpool.tune.gpu_runner import GpuRunner

Callback = Callable[[], object]


@dataclass(order=True)
class _GpuTask:
    rank: tuple[float, int]
    work: Callable[[GpuRunner], Any] | None = field(compare=False)  # None ends the thread
    then: Callable[[Any], object] = field(compare=False)
    if_lost: Callable[[str], Any] = field(compare=False)
    losses: int = field(default=0, compare=False)


class GpuPool:
    """Whatever it has to tell, it posts, for the sweep's own thread to run."""

    def __init__(
        self,
        runners: Sequence[GpuRunner],
        profile: Profile,
        post: Callable[[Callback], None],
        on_none_left: Callable[[str], None],
    ) -> None:
        self.card: Card | None = None  # the first to answer; the others must be like it
        self._runners, self._profile = runners, profile
        self._post, self._on_none_left = post, on_none_left
        self._tasks: queue.PriorityQueue[_GpuTask] = queue.PriorityQueue()
        self._serial = itertools.count()
        self._lock = threading.Lock()
        self._left = len(runners)
        self._closed = False
        self._threads = [
            threading.Thread(target=self._serve, args=[runner], name="tlpool-gpu", daemon=True)
            for runner in runners
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def give(
        self,
        rank: float,
        work: Callable[[GpuRunner], Any],
        then: Callable[[Any], object],
        if_lost: Callable[[str], Any],
    ) -> None:
        """The lowest rank goes first. If the task keeps losing its GPU, `if_lost` makes its outcome."""
        self._tasks.put(_GpuTask((rank, next(self._serial)), work, then, if_lost))

    def close(self) -> None:
        self._closed = True
        for _ in self._threads:
            self._tasks.put(_GpuTask((-2, next(self._serial)), None, print, print))
        closers = [threading.Thread(target=runner.connection.close) for runner in self._runners]
        for thread in closers:
            thread.start()
        for thread in (*closers, *self._threads):
            if thread.is_alive():
                thread.join()

    def _serve(self, runner: GpuRunner) -> None:
        losses, reason = 0, ""
        while losses < retry.CONFIRMATIONS and not self._closed:
            task = None
            try:
                if objection := self._objection(runner.open()):
                    reason = objection
                    break
                while (task := self._tasks.get()).work:
                    self._post(partial(task.then, task.work(runner)))
                    losses = 0
            except WorkerGone as gone:
                reason = str(gone)
                losses = 0 if task and self._give_up(task, reason) else losses + 1
            except Exception as error:  # the sweep must not wait for ever
                self._post(partial(_raise, error))
                return
        if not self._closed:
            runner.connection.close()
            self._post(partial(self._drop, reason))

    def _give_up(self, task: _GpuTask, reason: str) -> bool:
        task.losses += 1
        if task.losses < retry.CONFIRMATIONS:
            self._tasks.put(task)
            return False
        self._post(partial(task.then, task.if_lost(f"Its GPU was lost each time that it ran: {reason}.")))
        return True

    def _objection(self, card: Card) -> str | None:
        if not is_of_type(card.model, card.arch, self._profile):
            return f"the card on {card.node} is {card.model}, which is not of the type {self._profile.name}"
        with self._lock:
            first = self.card = self.card or card
        if (card.model, card.driver) != (first.model, first.driver):
            return (
                f"{card.node} has {card.model} with driver {card.driver}, whose times cannot be compared "
                f"with those of {first.model} with driver {first.driver}"
            )
        return None

    def _drop(self, reason: str) -> None:
        self._left -= 1
        if self._left:
            log.warning(f"A GPU is left out of the sweep: {reason}.")
        else:
            self._on_none_left(f"No GPU is left to measure on: {reason}.")


def _raise(error: Exception) -> None:
    raise error
