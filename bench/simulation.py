"""The real scheduler with simulated workers, in simulated time.

The caller takes the scheduler's real CPU time, and a measured time for gathering each kernel. The two never
overlap, as they would not in one interpreter.
"""

import heapq
import itertools
import random
import time
from collections import deque

from tlpool.dispatch import dispatcher, scheduler

LATENCY = 0.005  # each way; an actor call takes about 1 ms


class Simulation:
    def __init__(self, times: list[dict], gather_seconds: float, jobs: int, nodes: int, cores: int) -> None:
        """`times` are the seconds of each phase of real jobs."""
        chance = random.Random(0)
        self._costs = [chance.choice(times) for _ in range(jobs)]
        self._gather_seconds = gather_seconds
        self._free = dict.fromkeys(map(str, range(nodes)), cores)
        self._steps = {node: deque() for node in self._free}
        self._scheduler = scheduler.Scheduler()
        self._events, self._order = [], itertools.count()
        self._inbox, self._unpublished = deque(), deque()
        self._caller_is_busy = False
        self.now = self.core_seconds = self.scheduling_seconds = 0.0
        self.finished = 0

    def run(self) -> None:
        for node, cores in self._free.items():
            self._tell(self._scheduler.set_worker, node, ["H100"], cores)
        for job in range(len(self._costs)):
            self._tell(self._scheduler.submit, job, "H100", 0)
        while self._events:
            self.now, _, action, args = heapq.heappop(self._events)
            action(*args)
        assert self.finished == len(self._costs)

    def _after(self, seconds: float, action, *args: object) -> None:
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, args))

    def _tell(self, change, *args: object) -> None:
        self._inbox.append((change, args))
        if not self._caller_is_busy:
            self._caller_is_busy = True
            self._after(0, self._take_turn)

    def _take_turn(self) -> None:
        """As the dispatcher: the events that have come, then decisions. Then one kernel is gathered."""
        start = time.process_time()
        while self._inbox:
            change, args = self._inbox.popleft()
            change(*args)
        decisions = self._scheduler.decide(feed=len(self._unpublished) < dispatcher.MAX_UNPUBLISHED)
        self._scheduler.queued(), self._scheduler.load()  # for the fleet
        took = time.process_time() - start
        self.scheduling_seconds += took
        for decision in decisions:
            self.finished += isinstance(decision, scheduler.Finish)
            if isinstance(decision, scheduler.Assign):
                self._after(took + LATENCY, self._arrive, decision)
        if self._unpublished:
            self._inbox.append((self._scheduler.built, [self._unpublished.popleft()]))
            took += self._gather_seconds
        self._after(took, self._end_turn)

    def _end_turn(self) -> None:
        self._caller_is_busy = bool(self._inbox)
        if self._inbox:
            self._take_turn()

    def _delivered(self, task: int) -> None:
        self._scheduler.delivered(task)
        self._unpublished.append(task)

    def _arrive(self, run: scheduler.Assign) -> None:
        self._steps[run.worker].append((run, "lower" if run.key else "elaborate"))
        self._fill_cores(run.worker)

    def _done(self, run: scheduler.Assign, step: str) -> None:
        change = {
            "elaborate": (self._scheduler.elaborated, run.task, [f"{run.task}"]),
            "lower": (self._scheduler.mark_waiting, run.task),
            "finish": (self._delivered, run.task),
        }[step]
        self._after(LATENCY, self._tell, *change)
        if step == "lower":
            self._steps[run.worker].appendleft((run, "finish"))
        self._free[run.worker] += 1
        self._fill_cores(run.worker)

    def _fill_cores(self, worker: str) -> None:
        while self._free[worker] and self._steps[worker]:
            run, step = self._steps[worker].popleft()
            seconds = self._costs[int(run.key or run.task)]
            front = seconds["elaborate"] + seconds["lower"]
            took = sum(seconds.values()) - front if step == "finish" else seconds[step]
            self._free[worker] -= 1
            self.core_seconds += took
            self._after(took, self._done, run, step)
