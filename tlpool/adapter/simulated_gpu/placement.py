"""The functions of torch that choose or tell a tensor's device."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _device

from tlpool.adapter.simulated_gpu import memory
from tlpool.adapter.simulated_gpu.operators import OperatorScope, tensors_in

_REAL_WHEN_COPIED = 1 << 16  # elements. A larger copy to the CPU stays simulated until it is read
_REAL_WHEN_MADE = 1 << 26
_BULK_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


def device_of(tensor: Any) -> Any:
    return allocation.device if (allocation := memory.of(tensor)) else tensor.device


def requested(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The simulated device that a call asks for its result to be on, if any."""
    device = kwargs.get("device")
    if device is None and _device.CURRENT_DEVICE is not None and function in _device._device_constructors():
        device = _device.CURRENT_DEVICE  # torch's own mode for this comes after ours
    if device is not None and (cuda := memory.cuda_device(device)):
        return cuda
    if function in _BULK_FACTORIES and str(device) in ("None", "cpu") and _is_bulk(args, kwargs):
        return memory.CPU
    return None


def _is_bulk(args: Any, kwargs: dict[str, Any]) -> bool:
    shape = args[0] if args and isinstance(args[0], list | tuple) else args or kwargs.get("size", ())
    is_plain = "out" not in kwargs and all(isinstance(size, int) for size in shape)
    dtype = kwargs.get("dtype") or torch.float32
    return is_plain and math.prod(shape) > _REAL_WHEN_MADE and getattr(dtype, "is_floating_point", False)


def to(tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
    other = kwargs.pop("tensor", kwargs.pop("other", args[0] if args else None))
    if isinstance(other, Tensor):
        args = (device_of(other), other.dtype, *args[1:])
    if args and not isinstance(args[0], torch.dtype | type):
        device, args = args[0], args[1:]
    else:
        device = kwargs.pop("device", None)
    kwargs = dict(zip(("dtype", "non_blocking", "copy"), args, strict=False)) | kwargs
    allocation, own = memory.of(tensor), device_of(tensor)
    target = own if device is None else memory.cuda_device(device) or torch.device(device)
    if not allocation and (target.type != "cuda" or tensor.is_meta):
        return Tensor.to(tensor, memory.CPU if target.type == "cuda" else target, **kwargs)
    kwargs |= {"non_blocking": False, "copy": kwargs.get("copy") or target != own}
    with OperatorScope(target):
        is_small = target != own and target.type == "cpu" and tensor.numel() <= _REAL_WHEN_COPIED
        is_real = is_small and memory.known(tensor) is not None
        return Tensor.to(tensor, memory.CPU if is_real else memory.META, **kwargs)


def _cuda(tensor: Any, device: Any = None, non_blocking: bool = False, **kwargs: Any) -> Any:
    return to(tensor, "cuda" if device is None else device, **kwargs)


def _type(tensor: Any, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        name = torch.empty(0, dtype=tensor.dtype, device=memory.CPU).type()
        return name.replace("torch.", "torch.cuda.") if device_of(tensor).type == "cuda" else tensor.type()
    if isinstance(dtype, torch.dtype):
        return to(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    named = torch.empty(0, device=memory.CPU).type(name.replace(".cuda.", "."))
    return to(tensor, "cuda" if ".cuda." in name else "cpu", named.dtype)


def _from_data(function: Any) -> Callable[..., Any]:
    """On the meta device, torch would drop the data."""

    def make(*args: Any, **kwargs: Any) -> Any:
        target = requested(function, args, kwargs)
        if function is Tensor.new_tensor and memory.of(args[0]):
            if kwargs.get("device") is None:
                target = device_of(args[0])
            args = (torch.empty(0, dtype=args[0].dtype, device=memory.CPU), *args[1:])
        if not target and not any(map(memory.of, tensors_in(args))):
            return function(*args, **kwargs)
        if args and isinstance(data := args[-1], Tensor):
            copies = function in (torch.tensor, Tensor.new_tensor)
            dtype = kwargs.get("dtype") or args[0].dtype
            made = to(data.detach() if copies else data, target or kwargs.get("device"), dtype, copy=copies)
        else:
            real = function(*_with_values(args), **kwargs | {"device": memory.CPU})
            made = to(real.detach(), target or memory.CPU)
        return made.requires_grad_() if kwargs.get("requires_grad") else made

    return make


def _new(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not (allocation := memory.of(tensor)):
        return tensor.new(*args, **kwargs)
    if args and torch.is_storage(args[0]) and args[0].device == memory.CPU:  # a data loader's shared batch
        return torch.empty(0, dtype=tensor.dtype, device=memory.CPU).new(*args)
    if args and isinstance(args[0], list | tuple) and not isinstance(args[0], torch.Size):  # data, not sizes
        return HANDLERS[Tensor.new_tensor](tensor, *args, **kwargs)
    with OperatorScope(allocation.device):
        return tensor.new(*args)


def _with_values(data: Any) -> Any:
    if isinstance(data, list | tuple):
        return [_with_values(each) for each in data]
    return memory.read(data)[0] if memory.of(data) else data


def _parse_to(*args: Any, **kwargs: Any) -> Any:
    if args and isinstance(args[0], Tensor):
        args = (device_of(args[0]), args[0].dtype, *args[1:])
    elif args and isinstance(args[0], int):
        args = (memory.cuda_device(args[0]), *args[1:])
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = memory.cuda_device(kwargs["device"])
    return torch._C._nn._parse_to(*args, **kwargs)


def _new_device(*args: Any, **kwargs: Any) -> Any:
    is_index = len(args) == 1 and isinstance(args[0], int)
    return memory.cuda_device(args[0]) if is_index else torch.device(*args, **kwargs)


def _set_data(tensor: Any, data: Any) -> None:
    """torch refuses data on another kind of device. CPU and CUDA count as one kind, and meta does not."""
    if tensor.is_meta == data.is_meta:
        tensor.data = data
    else:
        torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))


def _can_swap_data(tensor: Any, data: Any) -> bool:
    if (memory.of(tensor) or not tensor.is_meta) and (memory.of(data) or not data.is_meta):
        return True
    return bool(torch._has_compatible_shallow_copy_type(tensor, data))


def _data_ptr(tensor: Any) -> int:
    if not (allocation := memory.of(tensor)):
        return int(tensor.data_ptr())
    return int(allocation.address + tensor.storage_offset() * tensor.element_size())


def _get_device(tensor: Any) -> int:
    return -1 if (index := device_of(tensor).index) is None else int(index)


def _is_on(kind: str) -> Callable[[Any], bool]:
    return lambda tensor: bool(device_of(tensor).type == kind)


HANDLERS: dict[Any, Callable[..., Any]] = {
    Tensor.device.__get__: device_of,
    Tensor.is_cuda.__get__: _is_on("cuda"),
    Tensor.is_cpu.__get__: _is_on("cpu"),
    Tensor.is_meta.__get__: _is_on("meta"),
    Tensor.get_device: _get_device,
    Tensor.data_ptr: _data_ptr,
    Tensor.data.__set__: _set_data,
    Tensor.to: to,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **kwargs: to(tensor, memory.CPU, **kwargs),
    Tensor.new: _new,
    Tensor.type: _type,
    Tensor.type_as: lambda tensor, other: to(tensor, other),
    Tensor.pin_memory: lambda tensor, device=None: tensor,
    Tensor.share_memory_: lambda tensor: tensor if memory.of(tensor) else tensor.share_memory_(),
    Tensor.is_pinned: lambda tensor, device=None: device_of(tensor).type == "cpu",
    torch.device: _new_device,
    torch._C._nn._parse_to: _parse_to,
    torch._has_compatible_shallow_copy_type: _can_swap_data,
    **{each: _from_data(each) for each in (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)},
}
