"""Cores reserved through Ray, one placement group each, so that they can be given back one by one."""

import time
from typing import Any

import ray

from tlpool.core.gpus import Profile
from tlpool.fleet.placement import Node, labels_of
from tlpool.fleet.ray.cluster import ACCELERATOR_LABEL, selector

IDLE_SECONDS = 1.0  # a surplus is kept this long, since demand comes in bursts
_PROMPT_SECONDS = 0.3
_WAIT_SECONDS = 2.0  # after this, a core that was not granted is taken to be another job's


class Leases:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._granted: list[Any] = []
        self._asked: list[tuple[Any, Any]] = []  # a group, and the object that says it is ready
        self._waiting_since = self._needed_at = 0.0

    def count(self) -> int:
        return len(self._granted)

    def expects_more(self) -> bool:
        """Whether cores were asked for a moment ago. Ray grants a free one within milliseconds."""
        return bool(self._asked) and time.monotonic() - self._waiting_since < _PROMPT_SECONDS

    def obtainable(self) -> int:
        refused = self._asked and time.monotonic() - self._waiting_since > _WAIT_SECONDS
        return len(self._granted) if refused else self._node.cores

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
        if ray.is_initialized():
            self._give_back(0, granted_too=True)

    def _give_back(self, count: int, granted_too: bool) -> None:
        while self._asked and len(self._granted) + len(self._asked) > count:
            ray.util.remove_placement_group(self._asked.pop()[0])
        while granted_too and len(self._granted) > count:
            ray.util.remove_placement_group(self._granted.pop())


class Demand:
    """An actor that no node fits. That is what makes an autoscaler add one."""

    def __init__(self, profile: Profile) -> None:
        wanted = ",".join(labels_of(profile))
        labels = {ACCELERATOR_LABEL: f"in({wanted})"} if wanted else {}
        self._actor = ray.remote(_Placeholder).options(num_cpus=1, label_selector=labels).remote()

    def close(self) -> None:
        if ray.is_initialized():
            ray.kill(self._actor)


class _Placeholder:
    pass
