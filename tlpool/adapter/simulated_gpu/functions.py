"""The mode that sees each call of torch, and shows the program a meta tensor as one on `cuda`."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tlpool.adapter.simulated_gpu import (
    autocast,
    generators,
    invented,
    memory,
    placement,
    reading,
    unsupported,
)
from tlpool.adapter.simulated_gpu.operators import OperatorScope, tensors_in
from tlpool.results import headline

_INDEXING = (Tensor.__getitem__, Tensor.__setitem__)
_SPLITTING = (torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
_RUN_NO_OPERATOR = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "ndim", "requires_grad", "layout")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "stride", "element_size", "is_contiguous")),
}


class Functions(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return _call(function, args, dict(kwargs or ()))
        except Exception as error:
            if re.search(r"(?<!, )\bmeta\b", cause := headline(str(error)), re.I):
                unsupported.note(f"{getattr(function, '__name__', 'An operation')}() failed: {cause}")
            raise


_mode = Functions()


def install() -> None:
    _mode.__enter__()
    threading.Thread._bootstrap_inner = resuming(threading.Thread._bootstrap_inner)  # type: ignore[attr-defined]
    torch.autograd._engine_run_backward = resuming(torch.autograd._engine_run_backward)
    push = torch._C._autograd._push_saved_tensors_default_hooks  # checkpointing compares devices in these
    torch._C._autograd._push_saved_tensors_default_hooks = lambda *hooks: push(*map(resuming, hooks))


def resuming(function: Callable[..., Any]) -> Callable[..., Any]:
    """For the program's code that torch calls back, or that starts a thread: the mode is off there."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        is_on = _mode in torch.overrides._get_current_function_mode_stack()
        with contextlib.nullcontext() if is_on else _mode:
            return function(*args, **kwargs)

    return call


def _call(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _RUN_NO_OPERATOR:
        return function(*args, **kwargs)
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if handler := placement.HANDLERS.get(function):
        return handler(*args, **kwargs)
    if target := placement.requested(function, args, kwargs):
        kwargs["device"] = memory.META
    elif not any(map(memory.of, tensors_in((*args, *kwargs.values())))):
        return function(*args, **kwargs)
    elif str(kwargs.get("device")) == "meta":
        target = memory.META
    if handler := reading.HANDLERS.get(function):
        with torch._C.DisableTorchFunction():
            return handler(*args, **kwargs)
    generator = kwargs.get("generator")
    if isinstance(generator, generators.CudaGenerator):
        del kwargs["generator"]
    else:
        generator = None
    if function in _INDEXING:
        args = (args[0], _with_tensors(args[1]), *args[2:])
    elif function in _SPLITTING and len(args) > 1:
        args = (args[0], _sizes_that_fit(*args, **kwargs), *args[2:])
    with OperatorScope(target, generator):
        if torch.is_autocast_enabled():
            args, kwargs = autocast.applied(function, args, kwargs)
        if function is torch.nn.functional.scaled_dot_product_attention:
            return _laid_out_like(args[0] if args else kwargs["query"], function(*args, **kwargs))
        return function(*args, **kwargs)


def _laid_out_like(query: Any, result: Any) -> Any:
    """Fused attention keeps the heads inside the sequence, if its query has them there."""
    if query.dim() == 4 and query.stride(1) < query.stride(2):
        return result.transpose(1, 2).contiguous().transpose(1, 2)
    return result


def _with_tensors(index: Any) -> Any:
    """torch would turn a list of positions into a meta tensor, and drop them."""
    if isinstance(index, tuple):
        return tuple(map(_positions, index))
    if isinstance(index, list) and any(isinstance(each, list | tuple) for each in index):
        return index  # torch may take it for a tuple
    return _positions(index)


def _positions(index: Any) -> Any:
    if isinstance(index, list | tuple | range | np.ndarray) and not list(tensors_in([index])):
        array = np.array(index)
        if array.ndim and array.dtype.kind in "iub":
            return torch.as_tensor(array, device=memory.CPU)
    return index


def _sizes_that_fit(tensor: Any, sizes: Any, dim: int = 0) -> Any:
    """Invented counts, such as each expert's tokens, must add up to the length that they divide."""
    if not isinstance(sizes, list | tuple) or not any(isinstance(x, invented.InventedInt) for x in sizes):
        return sizes
    share, rest = divmod(tensor.shape[dim], len(sizes))
    return [share + (position < rest) for position in range(len(sizes))]
