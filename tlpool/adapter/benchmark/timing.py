"""Timing launches, in milliseconds, in a way that a busy host cannot skew."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from tlpool.adapter.releases import versions

_FLUSH_BYTES = 256 << 20  # as TileLang's and Triton's timers
# How many cycles the GPU is held back, so that the host gets ahead of it. Each try waits longer.
_HEAD_STARTS = (1 << 19, 1 << 22, 1 << 25, 1 << 27)

Action = Callable[[], object]


def on_cpu(launch: Action, restore: Action, count: int) -> list[float]:
    """The thread's own clock stands still while a compiler has its core."""
    samples = []
    for _ in range(count):
        restore()
        start = time.thread_time_ns()
        launch()
        samples.append(max(time.thread_time_ns() - start, 1) / 1e6)
    return samples


def on_gpu(launch: Action, restore: Action, count: int) -> list[float]:
    """Device events around each launch, after a flush of the L2 cache.

    If the GPU reaches the first event before the host has queued the launch, it times the host.
    TileLang's timer cannot tell, so here such a sample is thrown away and taken again.
    """
    samples: list[float] = []
    for cycles in _HEAD_STARTS:
        torch.cuda._sleep(cycles)
        queued = []
        for _ in range(count - len(samples)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            restore()
            versions.flush_l2(_flush_buffer())
            start.record()
            launch()
            end.record()
            queued.append((start, end, not start.query()))
        torch.cuda.synchronize()
        samples += [start.elapsed_time(end) for start, end, in_time in queued if in_time]
        if len(samples) == count:
            break
    # A kernel that waits for the device on the host is never queued in time.
    return samples or [start.elapsed_time(end) for start, end, _ in queued]


@functools.cache
def _flush_buffer() -> Any:
    return torch.zeros(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
