"""What a captured compile returns in place of a JITKernel."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from tilelang import JITKernel, tvm

from tlpool.adapter import upstream
from tlpool.results import headline

_SET_BY_A_COMPILE = ("backend", "backend_context", "target_host", "verbose")

# A program that catches one of these takes a path that it would not take on a GPU.
errors: list[str] = []
on_error: Callable[[str], None] | None = None


class MetaErrors(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Notes each use of a tensor that fails because it is a meta tensor."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **(kwargs or {}))
        except Exception as error:
            if re.search(r"\bmeta\b", headline(str(error)), re.I):
                _note(f"{getattr(function, '__name__', 'An operation')}() failed: {headline(str(error))}")
            raise


def caught() -> str | None:
    """Why a job that has ended well may still have missed kernels."""
    if not errors:
        return None
    cause = "The job caught an error that it would not meet on a GPU, so it may have skipped kernels."
    return f"{cause} {errors[0]}"


def _note(error: str) -> str:
    errors.append(error)
    if on_error:
        on_error(error)
    return error


class StandIn:
    """Calling it gives meta tensors. What only a compiled kernel knows fails by name."""

    latency = ref_latency = config = None

    def __init__(self, inputs: dict[str, Any], on_use: Callable[[], None]) -> None:
        self.prim_func = inputs["func"]
        self.target = inputs["target"]
        self.execution_backend = inputs["execution_backend"]
        self.pass_configs = inputs["pass_configs"]
        self.compile_flags = inputs["compile_flags"]
        self.out_idx = output_indices(self.prim_func, inputs["out_idx"])
        self.note_use = on_use

    @property
    def params(self) -> Any:
        return upstream.get("extrac_params")(self.prim_func)

    def __call__(self, *args: Any) -> Any:
        self.note_use()
        if not self.out_idx:
            return []
        sizes = self._sizes(args)
        params = self.params
        outputs = [meta_tensor(params[index], sizes) for index in self.out_idx]
        return outputs[0] if len(outputs) == 1 else outputs

    def __getattr__(self, name: str) -> NoReturn:
        message = f"Under a GPU profile kernels are not compiled, so this one has no {name!r}."
        is_real = not name.startswith("_") and (hasattr(JITKernel, name) or name in _SET_BY_A_COMPILE)
        raise AttributeError(_note(message) if is_real else message)

    def _sizes(self, args: tuple[Any, ...]) -> dict[Any, Any]:
        """The value of each symbolic size that the arguments reveal."""
        func = self.prim_func
        inputs = [var for index, var in enumerate(func.params) if index not in self.out_idx]
        sizes = {}
        for var, arg in zip(inputs, args, strict=False):
            pairs = [(var, arg)]
            if var in func.buffer_map and isinstance(arg, torch.Tensor):
                pairs = list(zip(func.buffer_map[var].shape, arg.shape, strict=False))
            for size, value in pairs:
                if isinstance(size, tvm.tirx.Var) and isinstance(value, int):
                    sizes[size] = tvm.tirx.const(value, size.dtype)
        return sizes


class _Unsized:
    """An output whose shape the call did not reveal. Only using it is an error."""

    def __init__(self, size: Any) -> None:
        self._size = size

    def __getattr__(self, name: str) -> NoReturn:
        message = f"This output has no {name!r}: no argument of its call gives the size {self._size}."
        raise AttributeError(message if name.startswith("_") else _note(message))


def output_indices(func: Any, out_idx: Any) -> list[int]:
    indices = [out_idx] if isinstance(out_idx, int) else out_idx or []
    return [int(index) % len(func.params) for index in indices]


def meta_tensor(param: Any, sizes: dict[Any, Any]) -> Any:
    shape = []
    for size in param.shape:
        if not isinstance(size, int):
            known = tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(size, sizes))
            if not isinstance(known, tvm.tirx.IntImm):
                return _Unsized(size)
            size = known.value
        shape.append(size)
    dtype = param.torch_dtype()
    if param.dtype.bits < 8 and shape:  # torch packs these
        shape[-1] = shape[-1] * param.dtype.bits * param.dtype.lanes // (8 * dtype.itemsize)
    return torch.empty(shape, dtype=dtype, device="meta")
