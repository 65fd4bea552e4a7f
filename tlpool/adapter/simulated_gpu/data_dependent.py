"""Operations that cannot wait, since the values of their inputs decide a shape or reach Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tlpool.adapter.simulated_gpu import contents, invented, memory

_aten = torch.ops.aten
_TALLIES = (_aten.bincount.default, _aten.repeat_interleave.Tensor, _aten._unique2.default)


def on_the_cpu(op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """The real result, and whether it came from invented values."""
    was_invented = False

    def values(tensor: Any) -> Any:
        nonlocal was_invented
        read, is_invented = memory.read(tensor)
        was_invented |= is_invented
        return read

    args, kwargs = tree_map_only(torch.Tensor, values, (args, kwargs))
    return op(*args, **kwargs), was_invented


def run(op: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
    if op is _aten.nonzero.default and memory.known(args[0]) is None:
        invented.note("the number of elements that a mask selects")
        count = args[0].numel() if memory.guess(args[0]) else 0
        return _unknown((count, args[0].dim()), torch.int64, device)
    if op in (_aten.equal.default, _aten.allclose.default) and any(memory.known(x) is None for x in args[:2]):
        invented.note("a comparison of tensors")
        return True
    if op in _TALLIES and memory.known(args[0]) is None and args[0].numel() > 1:
        return _tally_of_unknown(op, args, kwargs, device)
    result, is_invented = on_the_cpu(op, args, kwargs)
    return tree_map_only(torch.Tensor, lambda real: upload(real, device, not is_invented), result)


def _tally_of_unknown(op: Any, args: Any, kwargs: dict[str, Any], device: Any) -> Any:
    """Invented elements are all alike, so the first gives the shapes at no cost."""

    def first(tensor: Any) -> Any:
        return memory.read(tensor)[0].as_strided([1], [1])

    result = op(*tree_map_only(torch.Tensor, first, args), **kwargs)
    if op is _aten.bincount.default:
        return _unknown(result.shape, result.dtype, device)
    if op is _aten.repeat_interleave.Tensor:
        return _unknown(result.numel() * args[0].numel(), result.dtype, device)
    values, inverse, counts = result
    shapes = values.shape, args[0].shape if inverse.numel() else 0, counts.shape
    return tuple(_unknown(shape, each.dtype, device) for each, shape in zip(result, shapes, strict=True))


def _unknown(shape: Any, dtype: Any, device: Any) -> Any:
    made = torch.empty(shape, dtype=dtype, device="meta")
    memory.mark(made.untyped_storage(), device)
    return made


def upload(real: Any, device: Any, is_known: bool) -> Any:
    result = torch.empty_like(real, device="meta")
    view = contents.snapshot(real) if is_known else None
    memory.mark(result.untyped_storage(), device, view.contents if view else None)
    return result


def _index(tensor: Any, indices: list[Any]) -> Any:
    expanded: list[Any] = []
    for index in indices:
        expanded += index.nonzero().unbind(1) if is_mask(index) else [index]
    return _aten.index.Tensor(tensor, expanded)


def _masked_select(tensor: Any, mask: Any) -> Any:
    tensor, mask = torch.broadcast_tensors(torch.atleast_1d(tensor), mask)
    return _index(tensor, [mask])


def is_mask(index: Any) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


# Only the mask's values matter to these, so the other tensor need not be computed.
BY_MASK: dict[Any, Callable[..., Any]] = {
    _aten.index.Tensor: _index,
    _aten.masked_select.default: _masked_select,
}
