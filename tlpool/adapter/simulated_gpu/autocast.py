"""Mixed precision. torch applies it by a tensor's real device, and it decides the types that kernels get."""

from typing import Any

import torch
from torch.utils._pytree import tree_map

from tlpool.adapter.simulated_gpu import memory

# The operators of ATen/autocast_mode.h, and then the functions that are made of them.
_LOWER = """linear matmul mm bmm mv addmm addbmm addmv addr baddbmm einsum prelu convolution conv1d conv2d
conv3d conv_transpose1d conv_transpose2d conv_transpose3d linalg_vecdot linalg_multi_dot lstm_cell
gru_cell scaled_dot_product_attention
__matmul__ __rmatmul__ linalg_matmul tensordot multi_head_attention_forward"""
_SINGLE = """softmax log_softmax layer_norm group_norm exp expm1 log log2 log10 log1p pow rsqrt reciprocal
softplus norm sum prod cumsum cumprod logsumexp acos asin cosh sinh tan erfinv nll_loss mse_loss l1_loss
smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits cosine_similarity dist cdist pdist renorm
linalg_vector_norm linalg_matrix_norm
__pow__ __rpow__ __rdiv__ __rtruediv__ square normalize softmin cross_entropy"""
_IS_LOWER = dict.fromkeys(_LOWER.split(), True) | dict.fromkeys(_SINGLE.split(), False)
# Only newer releases of torch cast these.
for _name, _operator in (("rms_norm", "rms_norm"), ("interpolate", "upsample_nearest2d")):
    if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{_operator}", "AutocastCUDA"):
        _IS_LOWER[_name] = False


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
