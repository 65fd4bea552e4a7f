"""`@tlpool.jit`: `tilelang.jit`, with the import of TileLang put off until the kernel is used."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import Any, overload

from tlpool.errors import nearest

OPTIONS = (
    "out_idx",
    "target",
    "target_host",
    "execution_backend",
    "verbose",
    "pass_configs",
    "debug_root_path",
    "compile_flags",
)


class Deferred:
    """Becomes a `tilelang.jit` function at its first call or attribute access."""

    __wrapped__: Callable[..., Any]
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        vars(self).update(_options=options, _kernel=None, _lock=threading.Lock())
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return resolve(self)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and self._kernel is None:  # inspect, doctest and IPython look for such names
            raise AttributeError(name)
        return getattr(resolve(self), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):
            super().__setattr__(name, value)
        else:
            setattr(resolve(self), name, value)

    def __reduce__(self) -> str:
        return self.__qualname__  # by name, as a function is

    def __repr__(self) -> str:
        return f"<tlpool.jit function {self.__qualname__}>"


@overload
def jit(func: Callable[..., Any], /, **options: Any) -> Deferred: ...
@overload
def jit(**options: Any) -> Callable[[Callable[..., Any]], Deferred]: ...
def jit(func: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Decorate a kernel function like `tilelang.jit`, but import TileLang only when the kernel is used.

    The cache keys are the same. At that first use, `T` and `tilelang` are bound in the function's module,
    unless it has its own.

    Args:
        func: The kernel function, when this is written as `@tlpool.jit` with no options.
        **options: Those of `tilelang.jit`: `out_idx`, `target`, `target_host`, `execution_backend`,
            `verbose`, `pass_configs`, `debug_root_path` and `compile_flags`.

    Returns:
        An object that becomes the jit function at its first call or attribute access.
    """
    for name in options:
        if name not in OPTIONS:
            raise TypeError(f"tlpool.jit has no option {name!r}.{nearest(name, OPTIONS)}")
    if func is None:
        return functools.partial(jit, **options)
    if not hasattr(func, "__globals__"):
        raise TypeError(f"tlpool.jit takes a function, not {func!r}. Give its options by keyword.")
    return Deferred(func, options)


def resolve(deferred: Deferred) -> Any:
    if deferred._kernel is None:
        names = _import_tilelang(deferred.__name__)  # outside the lock, which must not wait on an import
        with deferred._lock:
            if deferred._kernel is None:
                function = deferred.__wrapped__
                # The two differ once a function is pickled, and TileLang reads annotations in the module.
                module = getattr(sys.modules.get(function.__module__), "__dict__", {})
                for namespace in (function.__globals__, module):
                    namespace.update({name: names[name] for name in names if namespace.get(name) is None})
                vars(deferred)["_kernel"] = names["tilelang"].jit(function, **deferred._options)
    return deferred._kernel


def _import_tilelang(kernel: str) -> dict[str, Any]:
    try:
        return {
            "tilelang": importlib.import_module("tilelang"),
            "T": importlib.import_module("tilelang.language"),
        }
    except ModuleNotFoundError as error:
        if error.name != "tilelang":
            raise
        raise ModuleNotFoundError(
            f"The kernel {kernel} needs TileLang, which is not installed. Run `pip install tilelang`.",
            name="tilelang",
        ) from None
