"""Running an operation on meta tensors, for the shapes of its results.

torch writes many meta kernels in Python, and they take up to a millisecond. So answers are remembered.
"""

from typing import Any

import torch

_MAX_REMEMBERED = 20_000
_IN_PLACE = object()

_remembered: dict[Any, Any] = {}


def run(op: Any, args: Any, kwargs: dict[str, Any], is_plain: bool) -> Any:
    """`is_plain` if the operation either makes new tensors, or changes and returns its first argument."""
    if not is_plain:
        return op(*args, **kwargs)
    key = op, _key(args), _key(list(kwargs.items())), torch.get_default_dtype()
    try:
        answer = _remembered.get(key)
    except TypeError:
        return op(*args, **kwargs)
    if answer is _IN_PLACE:
        return args[0]
    if answer is not None:
        made = [torch.empty_strided(shape, step, dtype=dtype, device="meta") for shape, step, dtype in answer]
        return made[0] if len(made) == 1 else tuple(made)
    result = op(*args, **kwargs)
    if len(_remembered) > _MAX_REMEMBERED:
        _remembered.clear()
    results = result if isinstance(result, tuple) else (result,)
    if args and result is args[0]:
        _remembered[key] = _IN_PLACE
    elif all(isinstance(each, torch.Tensor) and each.layout is torch.strided for each in results):
        _remembered[key] = [(each.shape, each.stride(), each.dtype) for each in results]
    return result


def _key(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride() if value.layout is torch.strided else {}
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), value
