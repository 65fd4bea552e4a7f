"""Jobs as bytes. Types are kept, tensors are described, and kernels travel with their source text."""

import dataclasses
import functools
import io
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from tlpool.compiler.deferred import OPTIONS, Deferred
from tlpool.jobs import DType, Job, Tensor, describe_tensor

_JIT_OPTIONS = tuple(name for name in OPTIONS if name != "debug_root_path")  # a worker writes nothing there


class Pickled(NamedTuple):
    parts: tuple[bytes, ...]  # source text, the kernel, the rest. A kernel's jobs share the first two
    modules: frozenset[str]  # the top-level modules that loading may import

    @property
    def data(self) -> bytes:
        return b"".join(self.parts)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        self.modules: set[str] = set()

    def reducer_override(self, thing: Any) -> Any:
        thing = describe_tensor(thing)
        if isinstance(thing, Tensor):
            return _meta_tensor, (thing.shape, thing.dtype, thing.strides)
        if isinstance(thing, DType):
            return _dtype, (thing.name,)
        if isinstance(thing, Deferred):
            return Deferred, (thing.__wrapped__, thing._options)
        if isinstance(thing, types.CodeType):
            # TileLang reads a kernel's source, and the worker may not have the file.
            self.sources[thing.co_filename] = linecache.getlines(thing.co_filename)
            self.modules.update(name.partition(".")[0] for name in _names_in(thing))
            return marshal.loads, (marshal.dumps(thing),)  # cloudpickle would drop the file name
        elif isinstance(thing, types.ModuleType):
            self.modules.add(thing.__name__.partition(".")[0])
        elif isinstance(thing, type | types.FunctionType):
            self.modules.add((thing.__module__ or "").partition(".")[0])
        elif type(thing).__module__.startswith("tilelang.") and (reduced := _reduce_decorated(thing)):
            return reduced
        return super().reducer_override(thing)


def dumps(thing: Any) -> Pickled:
    file = io.BytesIO()
    pickler = _Pickler(file)
    kernel = thing
    while isinstance(kernel, Job):
        kernel = kernel.kernel
    pickler.dump(kernel)
    first = file.tell()
    pickler.dump(thing)  # refers to the kernel through the pickler's memo
    data = file.getvalue()
    parts = _shared(pickle.dumps(pickler.sources)), _shared(data[:first]), data[first:]
    return Pickled(parts, frozenset(pickler.modules))


@functools.lru_cache(64)
def _shared(data: bytes) -> bytes:
    """One object for equal bytes, or each waiting job would hold a copy of its kernel's file."""
    return data


def loads(data: bytes) -> Any:
    file = io.BytesIO(data)
    for name, lines in pickle.load(file).items():
        provide_source(name, lines)
    unpickler = pickle.Unpickler(file)
    unpickler.load()
    return unpickler.load()


def provide_source(file_name: str, lines: list[str]) -> None:
    if lines:  # with no time stamp, linecache never checks the entry against a file
        linecache.cache[file_name] = (sum(map(len, lines)), None, lines, file_name)


def home_of(kernel: Any) -> tuple[types.ModuleType, str] | None:
    """The importable module and the name under which a kernel object is found, if any."""
    function = _function_of(kernel)
    if function is None or function.__module__ == "__main__":
        return None
    module = sys.modules.get(function.__module__)
    if module and getattr(module, "__file__", None) and vars(module).get(function.__name__) is kernel:
        return module, function.__name__
    return None


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*inner)


def _function_of(thing: Any) -> types.FunctionType | None:
    if isinstance(thing, Deferred):
        thing = thing.__wrapped__
    for wrapper in ("jit_impl", "func", "orig_func"):
        if type(thing).__module__.startswith("tilelang."):
            thing = getattr(thing, "__dict__", {}).get(wrapper, thing)
    return thing if isinstance(thing, types.FunctionType) else None


def _reduce_decorated(thing: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Decorate again on the other side: these objects hold compiled kernels and generated code."""
    kind = type(thing).__name__
    if kind == "JITImpl":
        return _jit, (thing.func.orig_func, {name: getattr(thing, name) for name in _JIT_OPTIONS})
    if kind == "AutoTuneImpl":
        return type(thing), tuple(getattr(thing, field.name) for field in dataclasses.fields(thing))
    if kind == "Macro":
        return _macro, (thing.orig_func,)
    return None


def _jit(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    import tilelang

    return tilelang.jit(function, **options)


def _macro(function: Callable[..., Any]) -> Any:
    import tilelang.language

    return tilelang.language.macro(function)


def _dtype(name: str) -> Any:
    import tilelang.language

    return tilelang.language.dtype(name)


def _meta_tensor(shape: Iterable[int], dtype: str, strides: Iterable[int] | None) -> Any:
    import torch

    element = getattr(torch, dtype, None)
    if not isinstance(element, torch.dtype):
        raise ValueError(f"torch has no dtype {dtype!r}")
    if strides is None:
        return torch.empty(shape, dtype=element, device="meta")
    return torch.empty_strided(shape, strides, dtype=element, device="meta")
