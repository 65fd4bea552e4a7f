"""Jobs: calls that ask TileLang for kernels, described without importing it."""

import itertools
import math
import operator
import os
import reprlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

from tlpool.errors import SetupError

MAX_JOBS = 1_000_000

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


@dataclass(frozen=True)
class Tensor:
    """Describes a tensor among a job's arguments, so that you need neither torch nor the data.

    The kernel function gets a meta tensor, which has a shape and a dtype but no values. A real tensor
    among the arguments is described in the same way.

    Attributes:
        shape: The size of each dimension.
        dtype: A torch dtype or its name, such as `"float16"`.
        strides: The step of each dimension, in elements. By default the tensor is contiguous.
    """

    shape: Sequence[int]
    dtype: Any
    strides: Sequence[int] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", tuple(map(operator.index, self.shape)))
        object.__setattr__(self, "dtype", f"{self.dtype}".removeprefix("torch."))
        if self.strides is not None:
            object.__setattr__(self, "strides", tuple(self.strides))

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class DType:
    """Becomes a `T.dtype` in the worker, for sweep files, which cannot hold one."""

    name: str

    def __repr__(self) -> str:
        return f"T.{self.name}"


@dataclass(frozen=True)
class Job:
    """One call of a kernel function. A worker makes the call, and builds each kernel that it asks for.

    The last four attributes are passed to `tilelang.compile`. They are only for a job that gives a bare
    `PrimFunc`, since a jit function sets its own.

    Attributes:
        kernel: What to call: a jit or `@autotune` function, a `PrimFunc`, or any function that asks
            TileLang for kernels. Give the object, or name it as `"file.py:attribute"` or
            `"package.module:attribute"`. For a factory, give another `Job` whose call returns the kernel.
        args: The positional arguments. They keep their types, and `Tensor` stands for a tensor.
        kwargs: The keyword arguments.
        out_idx: Which of the kernel's parameters are outputs.
        pass_configs: Options for TileLang's compiler passes.
        compile_flags: More flags for the device compiler.
        execution_backend: How TileLang launches the kernel, such as `"tvm_ffi"` or `"nvrtc"`.
    """

    kernel: Any
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    out_idx: int | Sequence[int] | None = None
    pass_configs: Mapping[str, Any] | None = None
    compile_flags: str | Sequence[str] | None = None
    execution_backend: str | None = None
    # Where a relative file name starts, fixed now because the caller may change directory.
    _base: str = field(default_factory=os.getcwd, repr=False, compare=False)

    def __post_init__(self) -> None:
        if isinstance(self.kernel, str):
            source, _, attribute = self.kernel.rpartition(":")
            if not source or not all(part.isidentifier() for part in attribute.split(".")):
                raise SetupError(
                    f"{self.kernel!r} does not name a kernel. "
                    "Write 'file.py:attribute' or 'package.module:attribute'."
                )
        if not isinstance(self.args, tuple | list):
            raise SetupError(f"args must be a tuple or a list, not {_short.repr(self.args)}.")
        object.__setattr__(self, "args", tuple(map(describe_tensor, self.args)))
        object.__setattr__(self, "kwargs", {k: describe_tensor(v) for k, v in (self.kwargs or {}).items()})

    def __hash__(self) -> int:
        return hash((self._name(), len(self.args), frozenset(self.kwargs)))

    def __repr__(self) -> str:
        # A jit function's own repr holds pages of generated code.
        kernel = repr(self.kernel) if isinstance(self.kernel, str | Job) else f"<{self._name()}>"
        given = ((each.name, getattr(self, each.name)) for each in fields(self)[1:] if each.repr)
        rest = (f"{name}={value!r}" for name, value in given if value is not None)
        return f"{type(self).__name__}({', '.join([kernel, *rest])})"

    def __str__(self) -> str:
        keywords = (f"{name}={_short.repr(value)}" for name, value in self.kwargs.items())
        return f"{self._name()}({', '.join([*map(_short.repr, self.args), *keywords])})"

    def _name(self) -> str:
        if isinstance(self.kernel, str | Job):
            return str(self.kernel)
        # Only instance dictionaries are read: an attribute lookup could wake a deferred stand-in.
        thing = self.kernel
        for wrapper in ("jit_impl", "func", "orig_func"):
            thing = getattr(thing, "__dict__", {}).get(wrapper, thing)
        if isinstance(thing, type(describe_tensor)):
            return thing.__name__
        return str(getattr(thing, "__dict__", {}).get("__name__", type(thing).__name__))


def describe_tensor(value: Any) -> Any:
    """A `Tensor` in place of a torch tensor; anything else as it is."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.Tensor):
        return value
    return Tensor(value.shape, value.dtype, strides=None if value.is_contiguous() else value.stride())


def grid(
    kernel: Any,
    axes: Mapping[str, Iterable[Any]],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> list[Job]:
    """Make one job for each combination of some keywords' values.

    Args:
        kernel: What each job calls, as for `Job`.
        axes: The values of each keyword, as in `{"bm": [64, 128], "stages": [2, 3]}`.
        args: The positional arguments of every job.
        kwargs: The keyword arguments of every job. An axis of the same name replaces one.
        **options: The keyword-only options of `Job`, such as `out_idx`.

    Returns:
        The jobs, with the last axis changing fastest.

    Raises:
        SetupError: An axis has no values, or there would be more than a million jobs.
    """
    return [Job(kernel, args, {**(kwargs or {}), **point}, **options) for point in combinations(axes)]


def combinations(axes: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    values = [axis_values(name, axis) for name, axis in axes.items()]
    check_count(math.prod(map(len, values)))
    return [dict(zip(axes, point, strict=True)) for point in itertools.product(*values)]


def axis_values(name: str, axis: Iterable[Any]) -> list[Any]:
    if isinstance(axis, str | bytes) or not isinstance(axis, Iterable):
        raise SetupError(f"The grid's {name!r} must be a list of values, not {_short.repr(axis)}.")
    if not (values := list(itertools.islice(axis, MAX_JOBS + 1))):
        raise SetupError(f"The grid's {name!r} has no values, so there are no jobs.")
    check_count(len(values))
    return values


def not_a_job(thing: object) -> SetupError:
    advice = "Write tlpool.Job(kernel, args), or tlpool.grid for many."
    if isinstance(thing, str | os.PathLike) and ":" not in str(thing):
        advice = "Sweep files and recordings are for the `tlpool` command."
    return SetupError(f"Expected a tlpool.Job, not a {type(thing).__name__}. {advice}")


def check_count(jobs: int) -> None:
    if jobs > MAX_JOBS:
        count = f"{jobs:,}" if jobs < 10**15 else "over 10^15"
        raise SetupError(f"That makes {count} jobs, and the limit is {MAX_JOBS:,}. Use a smaller grid.")
