"""What makes a meta tensor a simulated one: a mark on its storage, which says where it is and what it holds.

Call these functions only while torch's function modes are off.
"""

import contextlib
import threading
import weakref
from typing import Any

import torch

from tlpool.adapter.simulated_gpu import invented
from tlpool.adapter.simulated_gpu.contents import StorageContents, TensorView

CPU, META = torch.device("cpu"), torch.device("meta")
_ALIGNMENT = 512  # as in torch's CUDA allocator
_MARK = "_tlpool_allocation"


class MemoryUse:
    allocated = peak = 0
    next_address = 1 << 46


class Allocation:
    def __init__(self, device: Any, size: int, held: StorageContents | None) -> None:
        self.device = device
        self.contents = held  # None if unknown
        self.guess: Any = None  # what to invent for each element, if not the usual
        self.address = MemoryUse.next_address
        rounded = -(-size // _ALIGNMENT) * _ALIGNMENT
        MemoryUse.next_address += rounded
        self._counted = rounded if device.type == "cuda" else 0
        MemoryUse.allocated += self._counted
        MemoryUse.peak = max(MemoryUse.peak, MemoryUse.allocated)

    def write(self, held: StorageContents | None) -> None:
        self.contents, self.guess = held, None
        if state.captured is not None:
            state.captured.add(self)

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # at exit the module is gone
            MemoryUse.allocated -= self._counted


class _ThreadState(threading.local):
    current = torch.device("cuda", 0)
    target: Any = None  # where the call that is under way puts its results
    generator: Any = None  # the one that it was given
    captured: weakref.WeakSet[Allocation] | None = None  # what a CUDA graph's capture has written so far


state = _ThreadState()


def of(value: Any) -> Allocation | None:
    if isinstance(value, torch.Tensor) and value.is_meta and value.layout is torch.strided:
        while torch._C._functorch.is_functorch_wrapped_tensor(value):  # inside vmap or grad
            value = torch._C._functorch.get_unwrapped(value)
        return getattr(value.untyped_storage(), _MARK, None)
    return None


def mark(storage: Any, device: Any, held: StorageContents | None = None) -> Allocation:
    allocation = Allocation(device, storage.nbytes(), held)
    setattr(storage, _MARK, allocation)
    return allocation


def cuda_device(device: Any) -> Any:
    """With its index. None if `device`, in any of torch's spellings, is not a CUDA device."""
    if isinstance(device, int):
        return torch.device("cuda", device)
    if isinstance(device, str):
        device = torch.device(device)
    if getattr(device, "type", None) != "cuda":
        return None
    return state.current if device.index is None else device


def known(tensor: Any) -> Any:
    """Its values on the CPU, which must not be changed. None if they are unknown."""
    if not tensor.is_meta:
        return tensor
    allocation = of(tensor)
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    if allocation is None or (held := allocation.contents) is None or held.is_blank:
        return None  # empty memory that is read was filled by something unseen
    try:
        values = TensorView.of(tensor, held).on(held.storage())
    except (LookupError, RuntimeError):
        allocation.contents = None
        return None
    if not held.is_exact:
        invented.note("random numbers")
    return values


def read(tensor: Any) -> tuple[Any, bool]:
    """Its values on the CPU, which must not be changed, and whether they were invented."""
    if (values := known(tensor)) is not None:
        return values, False
    invented.note("a tensor's contents")
    return _filled(tensor, guess(tensor)), True


def guess(tensor: Any) -> Any:
    if (allocation := of(tensor)) and allocation.guess is not None:
        return allocation.guess
    return invented.FLOAT if tensor.is_floating_point() or tensor.is_complex() else invented.INTEGER


def _filled(like: Any, value: Any) -> Any:
    """It takes one element's memory."""
    one = torch.zeros(like.element_size(), dtype=torch.uint8, device=CPU).view(like.dtype)
    with contextlib.suppress(RuntimeError):  # packed types cannot be filled
        one.fill_(value)
    return one.as_strided(like.shape, [0] * like.dim())
