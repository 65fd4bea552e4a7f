"""When each guided case of a sweep asks for configs, and for how many. Pure logic.

Cases take turns, so that each can learn from those before it. The next starts while the last configs of one
are still under way, so that no core waits.
"""

import math
from collections import deque
from collections.abc import Sequence
from typing import Protocol

FIRST_CASE_SHARES = 3  # of a budget, where each later case of its kernel has one


class PacedCase(Protocol):
    kernel: str
    trials: float  # the most that it may ask for

    @property
    def done(self) -> bool: ...
    @property
    def is_ready(self) -> bool: ...
    @property
    def wants_more(self) -> bool: ...
    @property
    def under_way(self) -> int: ...
    def ask(self, n: int) -> None: ...
    def seconds_to_finish(self) -> float: ...
    def wrap_up(self) -> None: ...


def batch_size(cores: int, trials: float, under_way: int) -> int:
    """How many configs to ask for now. More under way keeps cores busy, and fewer learn from more results."""
    most = int(max(min(cores * 1.5, trials / 5), 4))
    return room if (room := most - under_way) >= max(most // 3, 2) else 0


class Pacer:
    def __init__(self, cases: Sequence[PacedCase], cores: int, began: float, ends: float) -> None:
        self._cores, self._ends, self._most_kept = cores, ends, (ends - began) / 2
        firsts = {case.kernel: case for case in reversed(cases)}
        self._turns = deque((case, FIRST_CASE_SHARES if firsts[case.kernel] is case else 1) for case in cases)
        self._shares = sum(shares for _, shares in self._turns)
        self._begun: list[PacedCase] = []
        self._turn_ends: float | None = None

    def step(self, now: float) -> None:
        self._begun = [case for case in self._begun if not case.done]
        left = self._ends - now
        if left < math.inf:  # the finals must fit in the budget too
            left -= min(1 + sum(case.seconds_to_finish() for case in self._begun), self._most_kept)
        if left <= 0:
            for case in self._begun:
                case.wrap_up()
        while self._turns:
            case, shares = self._turns[0]
            if not case.wants_more or (self._turn_ends is not None and now > self._turn_ends):
                self._end_turn()
                continue
            n = batch_size(self._cores, case.trials, sum(each.under_way for each in self._begun))
            if not (n and case.is_ready):
                return
            if self._turn_ends is None:
                self._turn_ends = now + max(left, 0) * shares / self._shares
                self._begun += [case] * (case not in self._begun)
            case.ask(n)

    def _end_turn(self) -> None:
        self._shares -= self._turns.popleft()[1]
        self._turn_ends = None
        if not self._turns:  # time that some cases did not need goes to the others
            self._turns.extend((case, 1) for case in self._begun if case.wants_more)
            self._shares = len(self._turns)
