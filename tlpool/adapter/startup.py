"""Importing TileLang once, in the process that all others are forked from."""

import gc
import tempfile
from pathlib import Path

from tlpool.adapter import callbacks, environment, toolchain, upstream
from tlpool.adapter.releases import speedups
from tlpool.adapter.speedups import heap, native, z3_cache
from tlpool.nvcc.host import HostBuild


def start(scratch: Path) -> HostBuild | None:
    """Returns the warm-up kernel's host step, if there is an nvcc, for its headers."""
    gc.disable()  # importing makes many objects and no garbage
    heap.keep_small()
    environment.adopt({})  # TileLang installs some tracing for good while it is imported
    with native.installed_after(scratch, speedups.on()):
        import torch

        torch.set_num_threads(1)  # a fork after a threaded op hangs at its next one
        upstream.require()
    from tlpool.adapter import capture, own_kernels
    from tlpool.adapter.lowering import lower
    from tlpool.adapter.simulated_gpu import eager, simulation  # noqa: F401
    from tlpool.adapter.speedups import ast_cache
    from tlpool.adapter.user_code import elaborate  # noqa: F401

    eager.spare_dynamo()
    capture.install()
    callbacks.remember_stock()
    if "ast_cache" in speedups.on():
        ast_cache.install(scratch / "rewrites")

    stub = None
    if "pooled_nvcc" in speedups.on() and toolchain.find_nvcc():
        recorder = capture.begin()
        own_kernels.matmul()
        (captured,) = recorder.captured.values()
        stub = lower.lower(captured, Path(tempfile.mkdtemp(dir=scratch))).host
    z3_cache.catch_up()
    settle()
    return stub


def settle() -> None:
    """Before forking: keep the collector off what exists, or each child would copy those pages."""
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
