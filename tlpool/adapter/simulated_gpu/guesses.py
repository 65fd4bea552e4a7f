"""What an unknown result of a comparison should look like: as if the kernel had been right."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tlpool.adapter.simulated_gpu import memory

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ON_GUESSES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a, *_: not a),
    **dict.fromkeys(("logical_and", "bitwise_and", "mul"), lambda a, b, *_: bool(a and b)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b, *_: bool(a or b)),
    **dict.fromkeys(("any", "all", "sum", "mean", "max", "count_nonzero"), lambda a, *_: a),
    **dict.fromkeys(("_to_copy", "clone"), lambda a, *_: a),
}


def of_result(name: str, args: Sequence[Any]) -> bool | None:
    """None for the usual invented value."""
    name = name.removesuffix("_")
    if name in ("isnan", "isinf", "_amp_foreach_non_finite_check_and_unscale"):  # GradScaler would skip steps
        return False
    if name in _COMPARISONS:
        left = memory.guess(args[0])
        return bool(getattr(operator, name)(left, left if isinstance(args[1], torch.Tensor) else args[1]))
    if name not in _ON_GUESSES:
        return None
    guessed = [allocation and allocation.guess for allocation in map(memory.of, args)]
    if all(each is None for each in guessed) or (name == "mul" and None in guessed):
        return None
    return bool(_ON_GUESSES[name](*(True if each is None else each for each in guessed)))
