"""Cores reserved through Ray, one placement group each, so that they can be given back one by one."""

import time
from dataclasses import dataclass
from typing import Any

import ray

from tlpool.fleet.placement import Node
from tlpool.fleet.ray.cluster import selector

IDLE_SECONDS = 1.0  # a surplus is kept this long, since demand comes in bursts
_PROMPT_SECONDS = 0.3
_WAIT_SECONDS = 2.0  # after this, a core that was not granted is taken to be another job's


@dataclass(frozen=True)
class Grant:
    cores: int
    obtainable: int  # the node's cores, less those that other work is known to occupy
    expects_more: bool = False  # cores were asked for a moment ago, and a free one comes within milliseconds


class Leases:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._granted: list[Any] = []
        self._asked: list[tuple[Any, Any]] = []  # a group, and the object that says it is ready
        self._waiting_since = self._needed_at = 0.0

    def grant(self) -> Grant:
        waited = time.monotonic() - self._waiting_since if self._asked else None
        is_refused = waited is not None and waited > _WAIT_SECONDS
        obtainable = len(self._granted) if is_refused else self._node.cores
        return Grant(len(self._granted), obtainable, waited is not None and waited < _PROMPT_SECONDS)

    def want(self, count: int) -> None:
        now = time.monotonic()
        if self._asked:
            ready = set(
                ray.wait([sign for _, sign in self._asked], num_returns=len(self._asked), timeout=0)[0]
            )
            self._granted += [group for group, sign in self._asked if sign in ready]
            self._asked = [(group, sign) for group, sign in self._asked if sign not in ready]
        if not self._asked:
            self._waiting_since = now
        while len(self._granted) + len(self._asked) < count:
            group = ray.util.placement_group([{"CPU": 1}], bundle_label_selector=[selector(self._node)])
            self._asked.append((group, group.ready()))
        if len(self._granted) <= count:
            self._needed_at = now
        self._give_back(count, granted_too=now - self._needed_at > IDLE_SECONDS)

    def close(self) -> None:
        self._give_back(0, granted_too=True)

    def _give_back(self, count: int, granted_too: bool) -> None:
        while self._asked and len(self._granted) + len(self._asked) > count:
            ray.util.remove_placement_group(self._asked.pop()[0])
        while granted_too and len(self._granted) > count:
            ray.util.remove_placement_group(self._granted.pop())
