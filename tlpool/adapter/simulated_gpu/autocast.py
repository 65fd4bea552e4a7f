"""Mixed precision. torch applies it by a tensor's real device, and it decides the types that kernels get."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from tlpool.adapter.simulated_gpu import memory

# The common ones of the lists in torch's page on automatic mixed precision.
_LOWER = """linear matmul __matmul__ __rmatmul__ mm bmm mv addmm addbmm addmv baddbmm einsum prelu conv1d
conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d scaled_dot_product_attention"""
_SINGLE = """softmax log_softmax layer_norm group_norm exp expm1 log log2 log10 log1p pow __pow__ rsqrt
reciprocal softplus norm normalize sum prod cumsum cumprod logsumexp cross_entropy nll_loss mse_loss l1_loss
cosine_similarity"""
_IS_LOWER = dict.fromkeys(_LOWER.split(), True) | dict.fromkeys(_SINGLE.split(), False)


def applied(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments, cast as they would be."""
    is_lower = _IS_LOWER.get(getattr(function, "__name__", ""))
    if is_lower is None or kwargs.get("dtype") or kwargs.get("out") is not None:
        return args, kwargs
    dtype = torch.get_autocast_dtype("cuda") if is_lower else torch.float32

    def cast(value: Any) -> Any:
        allocation = memory.of(value)
        is_cast = allocation and allocation.device.type == "cuda" and value.is_floating_point()
        return value.to(dtype) if is_cast and value.dtype is not torch.float64 else value

    return tree_map(cast, (args, kwargs))
