"""Comparing what a kernel gave with what the reference gave."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

DEFAULT_TOLERANCE = 0.02


@dataclass(frozen=True)
class Tolerance:
    """With None, a tolerance follows the output's dtype, and the absolute one also its scale."""

    rtol: float | None = None
    atol: float | None = None
    mismatches: float = 0.0  # the share of elements that may be outside it


@contextlib.contextmanager
def poisoned_outputs(kernel: Any) -> Iterator[None]:
    """New tensors start as NaN or the largest integer. Else one could hold the last config's right answer."""
    # torch cannot fill a tensor of packed elements, and would refuse to make it.
    packed = any(kernel.params[index].is_float4() for index in kernel.adapter.result_idx)
    # torch.use_deterministic_algorithms does the same, and takes seconds to import Inductor.
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(not packed, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before, warn_only=True)


def same_bits(one: Any, other: Any) -> bool:
    return bool(torch.equal(_bytes(one), _bytes(other)))


def flaw(name: str, got: Any, expected: Any, tolerance: Tolerance, before: Any = None) -> str | None:
    """What is wrong with an output. `before` is what it held, if it was passed in."""
    expected = torch.as_tensor(expected, device=got.device)
    if got.shape != expected.shape:
        return f"{name} has the shape {list(got.shape)}, and the reference's has {list(expected.shape)}."
    if not got.numel():
        return None
    exact = not got.is_floating_point() and not got.is_complex()
    if got.is_floating_point() and got.dtype.itemsize == 1 and "float4" in str(got.dtype):
        return None if same_bits(got, expected) else f"{name} differs from the reference."  # packed
    ours, theirs = _widened(got), _widened(expected)
    common = torch.promote_types(ours.dtype, theirs.dtype)
    ours, theirs = ours.to(common), theirs.to(common)
    default = 0.0 if exact else max(DEFAULT_TOLERANCE, 2 * torch.finfo(got.dtype).eps)
    rtol = default if tolerance.rtol is None else tolerance.rtol
    atol = default * _scale(theirs) if tolerance.atol is None else tolerance.atol
    bad = ours != theirs
    if not exact or rtol or atol:
        bad = ~torch.isclose(ours, theirs, rtol=rtol, atol=atol, equal_nan=True)
    count = int(bad.sum())
    if not count:
        return None

    # No share of these is allowed.
    void = ~ours.isfinite()
    if exact and got.dtype is not torch.bool:
        void = ours == min(torch.iinfo(got.dtype).max, torch.iinfo(torch.int64).max)
    if before is not None:
        void |= ours == _widened(before)
    cause = f"{name} differs from the reference."
    if (void := void & bad).any():
        cause, bad, count = f"{name} is NaN, infinite or unwritten in places.", void, int(void.sum())
    elif count <= tolerance.mismatches * got.numel():
        return None
    first = int(bad.flatten().to(torch.uint8).argmax())
    return (
        f"{cause}\n{count:,} of {got.numel():,} elements, with rtol {rtol:.3g} and atol {atol:.3g}. "
        f"Element {first:,} is {ours.flatten()[first].item():.6g}, not {theirs.flatten()[first].item():.6g}."
    )


def _scale(tensor: Any) -> float:
    """The mean size of the finite elements. A fixed atol would pass zeros for an output of small values."""
    if not tensor.is_floating_point() and not tensor.is_complex():
        return 0.0
    sizes = tensor.abs().nan_to_num(0.0, 0.0, 0.0).flatten()
    sample = sizes[:: len(sizes) // 100_000 | 1]
    sample = sample[sample > 0]
    # A mask of -1e9 would swell the mean until anything passed, so the smaller elements cap it.
    cap = 10 * float(sample.kthvalue(len(sample) // 10 + 1).values) if len(sample) else 0.0
    return min(float(sizes.mean()), cap)


def _widened(tensor: Any) -> Any:
    if tensor.is_floating_point():
        return tensor if tensor.dtype is torch.float64 else tensor.float()
    return tensor if tensor.is_complex() else tensor.long()


def _bytes(tensor: Any) -> Any:
    return tensor.contiguous().view(-1).view(torch.uint8)
