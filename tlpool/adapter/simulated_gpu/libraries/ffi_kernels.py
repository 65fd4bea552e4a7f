"""Other libraries' kernels behind TVM's FFI do nothing, and those built on demand are not built."""

import functools
import sys
from typing import Any

from torch.utils._pytree import tree_leaves

from tlpool.adapter import upstream
from tlpool.adapter.simulated_gpu import imports, invented, tensors
from tlpool.adapter.simulated_gpu.libraries import missing_driver

# Each of these runs nvcc, often for minutes, and returns a module of kernels.
_BUILDERS = {
    "flashinfer.jit.core": ("JitSpec", "build_and_load"),
    "sglang.kernels.jit.utils.compile.loader": (None, "load_jit"),
}


class _UnbuiltModule(int):
    """It also stands for what its host functions return, which is a size or an object with more functions."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def host_function(*_: Any, **__: Any) -> _UnbuiltModule:
            invented.note("a result of a library that was not built")
            return self

        return _unless_simulated(host_function)

    __getitem__ = get_function = __getattr__


class _LoadedModule:
    """A function that is given no simulated tensor is host code, and runs."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return _unless_simulated(getattr(self._module, name))

    def get_function(self, *args: Any, **kwargs: Any) -> Any:
        return _unless_simulated(self._module.get_function(*args, **kwargs))

    __getitem__ = get_function

    def __call__(self, *args: Any) -> Any:
        return self.main(*args)


def install() -> None:
    imports.after_import("tvm_ffi", lambda _: upstream.patch("load_module", _load_module))
    imports.after_import("flashinfer.autotuner", _stop_tuning)
    for module, (owner, name) in _BUILDERS.items():
        imports.after_import(module, functools.partial(_skip_builder, owner, name))


def _load_module(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if sys._getframe(2).f_globals.get("__name__", "").partition(".")[0] in ("tvm", "tilelang"):
        return stock(*args, **kwargs)
    return _LoadedModule(missing_driver.with_stubs(stock)(*args, **kwargs))


def _skip_builder(owner: str | None, name: str, module: Any) -> None:
    holder = getattr(module, owner, None) if owner else module
    if hasattr(holder, name):
        setattr(holder, name, lambda *_, **__: _UnbuiltModule(invented.INTEGER))


def _stop_tuning(autotuner: Any) -> None:
    """Servers have FlashInfer time its kernels at their start, and keep the winners for the next one."""
    autotuner.AutoTuner.is_tuning_mode = property(lambda _: False, lambda *_: None)
    autotuner.AutoTuner.save_configs = lambda *_, **__: None


def _unless_simulated(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(tensors.is_simulated, tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        tensors.launched((args, kwargs))
        return None

    return call if callable(function) else function
