"""Asking an autoscaler for nodes, with placement groups that no present node can hold.

Ray's `request_resources` would replace other programs' requests, and outlive a caller that is killed.
"""

import re
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import ray

from tlpool.fleet.ray.cluster import ACCELERATOR_LABEL, NODE_LABEL
from tlpool.fleet.scaling import NodeKind

_STEADY_SECONDS = 2.0  # a queue's length changes all the time, and an autoscaler looks every 5 s
_LABEL = re.compile(
    r"[a-zA-Z0-9]([\w.-]{0,61}[a-zA-Z0-9])?", re.ASCII
)  # Ray refuses a selector with any other


class Demand:
    def __init__(self) -> None:
        self._groups: list[Any] = []
        self._cores: Mapping[NodeKind, int] = {}
        self._avoided: Collection[str] | None = None
        self._published_at = 0.0

    def publish(self, cores: Mapping[NodeKind, int], avoided: Collection[str]) -> None:
        """`avoided` are the ids of the nodes that may have a free core."""
        is_alike = cores.keys() == self._cores.keys() and avoided == self._avoided
        if is_alike and (cores == self._cores or time.monotonic() - self._published_at < _STEADY_SECONDS):
            return
        self._avoided = None  # if Ray fails below, the next call starts over
        while self._groups:
            ray.util.remove_placement_group(self._groups[-1])
            self._groups.pop()
        for kind, count in cores.items():
            labels = list(filter(_LABEL.fullmatch, kind.labels))
            if not kind.excludes and not labels:  # no node can be of this type
                continue
            selector = _selecting(ACCELERATOR_LABEL, labels, kind.excludes)
            selector |= _selecting(NODE_LABEL, avoided, excludes=True)
            for size in _sizes(count):
                group = ray.util.placement_group([{"CPU": 1}] * size, bundle_label_selector=[selector] * size)
                self._groups.append(group)
        self._cores, self._avoided, self._published_at = cores, avoided, time.monotonic()


def _selecting(label: str, values: Collection[str], excludes: bool) -> dict[str, str]:
    return {label: f"{'!' * excludes}in({','.join(sorted(values))})"} if values else {}


def _sizes(count: int) -> Iterator[int]:
    """An autoscaler meets a group whole or not at all. Some of 1, 2, 4 and so on make any number."""
    size = 1
    while count:
        yield (taken := min(size, count))
        count, size = count - taken, size * 2
