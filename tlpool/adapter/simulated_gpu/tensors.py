"""What a kernel that does not run does to simulated tensors."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tlpool.adapter.simulated_gpu import memory
from tlpool.adapter.simulated_gpu.memory import Allocation


def is_simulated(value: Any) -> bool:
    return allocation(value) is not None


def allocation(value: Any) -> Allocation | None:
    with torch._C.DisableTorchFunction():
        return memory.of(value)


def forget(tensor: Any) -> None:
    """A kernel has written it."""
    if its := allocation(tensor):
        its.write(None)


def launched(args: Any) -> None:
    """A kernel has run that may have written any of these. Integers that were filled before are indices."""
    for each in tree_leaves(args):
        its = allocation(each)
        if its and (not its.contents or its.contents.is_blank or each.is_floating_point()):
            its.write(None)


def unknown(meta_tensor: Any, device: Any) -> Any:
    """Make a new meta tensor a kernel's output on that device."""
    with torch._C.DisableTorchFunction():
        memory.mark(meta_tensor.untyped_storage(), device).write(None)
    return meta_tensor
