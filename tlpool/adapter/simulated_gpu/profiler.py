"""torch's profiler sees the CPU alone, so it finds no kernel and no time on the GPU."""

import functools
from typing import Any

import torch

from tlpool.adapter.simulated_gpu import invented


def install() -> None:
    stock = torch.profiler.profile.__init__

    @functools.wraps(stock)
    def init(profile: Any, **options: Any) -> None:
        invented.note("a timing")
        stock(profile, **options | {"activities": [torch.profiler.ProfilerActivity.CPU]})

    torch.profiler.profile.__init__ = init
