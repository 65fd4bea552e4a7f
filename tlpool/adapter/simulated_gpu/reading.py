"""The functions of torch that hand a simulated tensor's values to Python, or to a file."""

import pickle
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tlpool.adapter.simulated_gpu import branches, contents, invented, memory, tensors

_MAX_PRINTED = 1 << 16


def _as_python(method: str) -> Callable[[Any], Any]:
    def convert(tensor: Any) -> Any:
        values, is_invented = memory.read(tensor)
        result = getattr(values, method)()
        if not is_invented:
            return result
        if method == "item" and tensor.is_floating_point() and memory.guess(tensor):
            result = float(memory.guess(tensor))  # a narrow type has rounded it to zero
        return invented.number(result)

    return convert


def _bool(tensor: Any) -> bool:
    values, is_invented = memory.read(tensor)
    likely = bool(values)
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("tlpool."):
        frame = frame.f_back
    return branches.choose(frame, likely) if is_invented else likely


def _numpy(tensor: Any, *, force: bool = False) -> Any:
    values = memory.read(tensor)[0]
    if values.numel() > contents.MAX_ELEMENTS:  # it stays untouched, and so takes no memory
        return np.zeros(values.shape, values.new_empty(0).numpy().dtype)
    return values.clone(memory_format=torch.contiguous_format).numpy(force=force)


def _array(tensor: Any, dtype: Any = None) -> Any:
    return _numpy(tensor) if dtype is None else _numpy(tensor).astype(dtype, copy=False)


def _repr(tensor: Any, **_: Any) -> str:
    allocation = memory.of(tensor)
    assert allocation is not None
    is_shown = tensor.numel() <= _MAX_PRINTED and allocation.contents and allocation.contents.is_exact
    if not is_shown or (values := memory.known(tensor)) is None:
        described = f"size={tuple(tensor.shape)}, dtype={tensor.dtype}, device='{allocation.device}'"
        return f"tensor(<simulated>, {described})"
    return f"{repr(values)[:-1]}, device='{allocation.device}')"


def _format(tensor: Any, spec: str) -> str:
    return format(_repr(tensor) if tensor.dim() else _as_python("item")(tensor), spec)


def _comparison(function: Any) -> Callable[..., Any]:
    def compare(first: Any, other: Any, *args: Any, **kwargs: Any) -> Any:
        if function in (torch.equal, Tensor.equal) and first.shape != other.shape:
            return False
        allocations = [memory.of(first), memory.of(other)]
        if all(each.contents for each in allocations if each):
            values = memory.known(first), memory.known(other)
            if all(each is not None for each in values):
                return function(*values, *args, **kwargs)
        invented.note("a comparison of tensors")
        return invented.number(True)

    return compare


# Each is used only if an argument is a simulated tensor.
HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.item: _as_python("item"),
    Tensor.tolist: _as_python("tolist"),
    Tensor.__bool__: _bool,
    Tensor.numpy: _numpy,
    Tensor.__array__: _array,
    Tensor.__repr__: _repr,
    Tensor.__format__: _format,
    **{each: _comparison(each) for each in (torch.equal, torch.allclose, Tensor.equal, Tensor.allclose)},
}


def install() -> None:
    _pass_comparisons()
    _pass_gradient_checks()
    _save_as_values()
    torch.serialization.register_package(15, lambda storage: None, _load)  # CUDA's own has 20


def _pass_comparisons() -> None:
    pair = torch.testing._comparison.TensorLikePair
    stock = pair._compare_values

    def compare_values(self: Any, actual: Any, expected: Any) -> None:
        with torch._C.DisableTorchFunction():
            allocations = list(filter(None, map(memory.of, (actual, expected))))
        if not allocations:
            stock(self, actual, expected)
        elif not all(each.contents for each in allocations):
            invented.note("a comparison of tensors")

    pair._compare_values = compare_values


def _pass_gradient_checks() -> None:
    module: Any = sys.modules["torch.autograd.gradcheck"]
    stock = module._gradcheck_helper

    def check(*args: Any, **kwargs: Any) -> Any:
        before = invented.count
        try:
            return stock(*args, **kwargs)
        except module.GradcheckError:
            if invented.count == before:
                raise
            return True

    module._gradcheck_helper = check


def _save_as_values() -> None:
    stock = Tensor._reduce_ex_internal

    def reduce(tensor: Any, protocol: int) -> Any:
        with torch._C.DisableTorchFunction():
            if allocation := memory.of(tensor):
                values, is_invented = memory.read(tensor)
                saved = (values if is_invented else values.clone(), tensor.dtype, str(allocation.device))
                return torch._utils._rebuild_device_tensor_from_cpu_tensor, (*saved, tensor.requires_grad)
        return stock(tensor, protocol)

    def send(tensor: Any) -> Any:
        """To another process, where it would arrive as a plain meta tensor."""
        if tensors.is_simulated(tensor):
            return pickle.loads, (pickle.dumps(tensor),)
        return torch.multiprocessing.reductions.reduce_tensor(tensor)

    Tensor._reduce_ex_internal = reduce
    for kind in (Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, send)


def _load(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    loaded = torch.UntypedStorage(storage.nbytes(), device="meta")
    with torch._C.DisableTorchFunction():
        view = contents.snapshot(torch.empty(0, dtype=torch.uint8, device=memory.CPU).set_(storage))
    memory.mark(loaded, memory.cuda_device(location), view.contents if view else None)
    return loaded
