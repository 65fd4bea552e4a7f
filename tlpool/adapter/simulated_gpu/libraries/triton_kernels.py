"""Triton's kernels are neither compiled nor run, and its autotuner times and stores nothing."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from tlpool.adapter.simulated_gpu import imports, invented, tensors
from tlpool.adapter.simulated_gpu.libraries import triton_writes


class _IdleKernel:
    """What a launch or a warmup returns. Programs size their grids by its use of resources."""

    n_spills = 0
    function = module = packed_metadata = hash = None

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name = name
        self.asm: dict[str, str] = {}
        self._options = {"num_warps": 4, "num_stages": 3, "num_ctas": 1} | options

    @property
    def n_regs(self) -> int:
        invented.note("a Triton kernel's use of resources")
        return 32

    @property
    def metadata(self) -> Any:
        invented.note("a Triton kernel's use of resources")
        return types.SimpleNamespace(**self._options | {"name": self.name, "shared": 1024})

    def _init_handles(self) -> None:
        """There is nothing to load."""

    def launch_metadata(self, *_: Any) -> None:
        """There is nothing to tell a profiler."""

    def run(self, *args: Any, **_: Any) -> None:
        tensors.launched(_with_bases(args))

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return self.run


def install() -> None:
    imports.after_import("triton", _idle)


def _idle(*_: Any) -> None:
    # Gluon's functions derive from JITFunction, and heuristics only wrap it.
    sys.modules["triton.runtime.jit"].JITFunction.run = _launch
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        interpreter.InterpretedFunction.run = _launch
    sys.modules["triton.runtime.autotuner"].Autotuner.run = _launch_first_config
    testing = sys.modules["triton.testing"]
    for name in [name for name in vars(testing) if name.startswith("do_bench")]:
        setattr(testing, name, _bench_like(getattr(testing, name)))


def _launch(function: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> _IdleKernel:
    if not warmup:
        given = dict(zip(function.arg_names, args, strict=False)) | kwargs
        tensors.launched(_with_bases(list(given.values())))
        for name in triton_writes.written(function.fn):
            tensors.forget(given.get(name))
    options = {name: value for name, value in kwargs.items() if name.startswith("num_")}
    return _IdleKernel(function.fn.__name__, options)


def _with_bases(args: Sequence[Any]) -> list[Any]:
    """Descriptors and reinterpreted tensors stand for the tensor in their `base`."""
    return [getattr(arg, "__dict__", {}).get("base", arg) for arg in args]


def _launch_first_config(tuner: Any, *args: Any, **kwargs: Any) -> Any:
    config = tuner.best_config = tuner.configs[0]
    return tuner.fn.run(*args, **kwargs | config.all_kwargs())


def _bench_like(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def bench(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        given["fn"]()
        time, quantiles = invented.milliseconds(), given.get("quantiles")
        if quantiles is not None:
            return time if len(quantiles) == 1 else [time] * len(quantiles)
        return [time] if given.get("return_mode") == "all" else time

    return bench
