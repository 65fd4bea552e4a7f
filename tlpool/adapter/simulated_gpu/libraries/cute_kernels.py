"""Kernels that a program gives to CuTeDSL's `cute.compile` are neither compiled nor run."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tlpool.adapter.simulated_gpu import imports, tensors

is_lowering = False  # then the kernel is TileLang's, and tlpool wants its cubin


class _UncompiledFunction:
    def __call__(self, *args: Any, **kwargs: Any) -> None:
        tensors.launched((args, kwargs))

    def export_to_c(self, *_: Any, **__: Any) -> None:
        """A library's own cache must get no file."""


def install() -> None:
    imports.after_import("cutlass.base_dsl.compiler", _skip_compiling)
    imports.after_import("cutlass.cute.runtime", _accept_simulated)


def _skip_compiling(compiler: Any) -> None:
    stock = compiler.CompileCallable.__call__
    compiler.CompileCallable.__call__ = lambda *args, **kwargs: (
        stock(*args, **kwargs) if is_lowering else _UncompiledFunction()
    )


def _accept_simulated(runtime: Any) -> None:
    stock: Callable[..., Any] = runtime.from_dlpack

    @functools.wraps(stock)
    def from_dlpack(tensor_dlpack: Any, *args: Any, **kwargs: Any) -> Any:
        if not tensors.is_simulated(given := tensor_dlpack):
            return stock(given, *args, **kwargs)
        tensors.launched(given)  # the kernel will see only what is returned here
        with torch._C.DisableTorchFunction():  # real memory that is never touched costs nothing
            real = torch.empty_strided(given.shape, given.stride(), dtype=given.dtype, device="cpu")
        return stock(real, *args, **kwargs)

    runtime.from_dlpack = from_dlpack
