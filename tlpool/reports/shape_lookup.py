"""Tuned configs by shape, written by `tlpool tune --table`. This file needs nothing but Python."""

import math
import numbers
from typing import Any

FORMAT_VERSION = 1
TABLE: list[dict[str, Any]] = []


def lookup(kernel: str, /, *args: Any, gpu: str | None = None, **kwargs: Any) -> dict[str, Any]:
    """The config of the tuned call that is nearest to this one. Arguments that are left out match any.

    Sizes are compared by their ratios, and all else must be equal. Raises LookupError if no call is like it.
    """
    rows = [row for row in TABLE if row["kernel"] == kernel and gpu in (None, row["gpu"], row["card"])]
    if len(gpus := sorted({row["gpu"] for row in rows})) > 1:
        raise LookupError(f"{kernel} was tuned for {', '.join(gpus)}. Say which, with `gpu`.")

    def distance(row: dict[str, Any]) -> float:
        if not kwargs.keys() <= row["kwargs"].keys():
            return math.inf
        theirs = [row["args"][: len(args)], [row["kwargs"][name] for name in kwargs]]
        return _distance([args, list(kwargs.values())], theirs)

    nearest = min(rows, key=distance, default=None)
    if nearest is None or distance(nearest) == math.inf:
        raise LookupError(f"No call of {kernel} like this one was tuned{f' for {gpu}' if gpu else ''}.")
    return dict(nearest["config"])


def _distance(ours: Any, theirs: Any) -> float:
    if hasattr(ours, "shape") and hasattr(ours, "dtype"):
        is_scalar = isinstance(ours, numbers.Real)  # one of NumPy's
        ours = float(ours) if is_scalar else [ours.dtype, list(ours.shape)]
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        return sum(map(_distance, ours, theirs)) if len(ours) == len(theirs) else math.inf
    if type(ours) in (int, float) and type(theirs) in (int, float):
        if min(ours, theirs) > 0:
            return math.log(ours / theirs) ** 2
        return (math.asinh(ours) - math.asinh(theirs)) ** 2
    return 0.0 if ours == theirs or str(ours).removeprefix("torch.") == theirs else math.inf
