"""A workload of 44 unlike kernels: no two rows share a kernel function.

The kernels are the work of two libraries, TileKernels (`tile_kernels`) and TileOPs (`tileops`), 22 from
each. Only the arguments are chosen here, for an H100. Both libraries declare Python 3.12 and work on 3.11:

    pip install --no-deps --ignore-requires-python tile-kernels==2.1.0 tileops==0.1.0 einops
"""

from collections.abc import Callable

import tilelang.language as T
import torch
from tile_kernels.engram.engram_gate_bwd_cuda import get_engram_gate_bwd_kernel_cuda
from tile_kernels.engram.engram_gate_fwd_cuda import get_engram_gate_fwd_kernel_cuda
from tile_kernels.engram.engram_hash_cuda import get_engram_hash_kernel_cuda
from tile_kernels.engram.engram_sinkhorn_cuda import get_engram_sinkhorn_momentum_kernel_cuda
from tile_kernels.mhc.expand_cuda import expand_to_mhc_fwd_cuda
from tile_kernels.mhc.post_cuda import mhc_post_fwd_cuda
from tile_kernels.mhc.pre_apply_mix_cuda import mhc_pre_apply_mix_fwd_cuda
from tile_kernels.mhc.pre_big_fuse_cuda import mhc_pre_big_fuse_fwd_cuda
from tile_kernels.mhc.sinkhorn_cuda import mhc_sinkhorn_fwd_cuda
from tile_kernels.moe.moe_topk_gate_backward_cuda import get_moe_topk_gate_backward_kernel_cuda
from tile_kernels.moe.moe_topk_gate_forward_cuda import get_moe_topk_gate_forward_kernel_cuda
from tile_kernels.moe.normalize_weight_cuda import get_normalize_weight_kernel_cuda
from tile_kernels.moe.topk_gate_cuda import get_topk_gate_kernel_cuda
from tile_kernels.quant.batched_transpose_weight_sf_cuda import get_batched_transpose_weight_sf_kernel_cuda
from tile_kernels.quant.cast_back_cuda import get_cast_back_kernel_cuda
from tile_kernels.quant.cast_cuda import get_cast_kernel_cuda
from tile_kernels.quant.common import CastInputConfig, get_cast_output_config
from tile_kernels.quant.norm_forward_cuda import get_norm_forward_and_per_token_cast_kernel_cuda
from tile_kernels.quant.per_block_cast_cuda import get_per_block_cast_kernel_cuda
from tile_kernels.quant.per_channel_cast_cuda import get_per_channel_cast_kernel_cuda
from tile_kernels.quant.per_token_cast_cuda import get_per_token_cast_kernel_cuda
from tile_kernels.quant.swiglu_forward_cuda import get_swiglu_forward_and_per_token_cast_kernel_cuda
from tile_kernels.transform.rope_cuda import get_rope_kernel_cuda

from bench import real_tileops
from bench.real_tileops import SMS

BF16 = CastInputConfig(torch.bfloat16)
FP8 = CastInputConfig(torch.float8_e4m3fn, (1, 128))
PER_TOKEN = get_cast_output_config("e4m3", (1, 128))
PER_32_CHANNELS = get_cast_output_config("e4m3", (1, 32))
PER_CHANNEL = get_cast_output_config("e4m3", (128, 1))
PER_BLOCK = get_cast_output_config("e4m3", (128, 128))


def _meta(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


KERNELS: dict[str, Callable[[], object]] = {
    # The first 14 rows are a short workload of their own, with each form of jit function in it.
    "topk_gate": lambda: get_topk_gate_kernel_cuda(256, 8),
    "moe_gate_bwd": lambda: get_moe_topk_gate_backward_kernel_cuda(6, 256, False),
    "engram_hash": lambda: get_engram_hash_kernel_cuda(),
    "engram_momentum": lambda: get_engram_sinkhorn_momentum_kernel_cuda(T.bfloat16, T.float32, True, 0.95),
    "cast_back": lambda: get_cast_back_kernel_cuda(7168, FP8, out_dtype=T.bfloat16),
    "per_channel_cast": lambda: get_per_channel_cast_kernel_cuda(7168, BF16, PER_CHANNEL),
    "mhc_expand": lambda: expand_to_mhc_fwd_cuda.compile(_meta(1, 4096), _meta(1, 4, 4096)),
    "mhc_post": lambda: mhc_post_fwd_cuda.compile(mhc=4, h=4096, vec=8),
    "mhc_apply_mix": lambda: mhc_pre_apply_mix_fwd_cuda.compile(mhc=4, h=4096),
    "engram_gate_fwd": lambda: get_engram_gate_fwd_kernel_cuda(4096, 1e-6, 4096**-0.5, SMS),
    "per_token_cast": lambda: get_per_token_cast_kernel_cuda(7168, 7168, BF16, PER_TOKEN),
    "cast": lambda: get_cast_kernel_cuda(T.float32, T.bfloat16, False, 2048),
    **{name: real_tileops.KERNELS[name] for name in ("rms_norm", "bmm")},
    # The rest
    "per_block_cast": lambda: get_per_block_cast_kernel_cuda(7168, BF16, PER_BLOCK),
    "swiglu_cast": lambda: get_swiglu_forward_and_per_token_cast_kernel_cuda(
        hidden=2048,
        num_experts=32,
        alignment=128,
        with_weight=True,
        with_routed_scaling=False,
        clamp_value=None,
        count_clamp=False,
        in_dtype=T.bfloat16,
        out_config=PER_TOKEN,
        num_sms=SMS,
    ),
    "norm_cast": lambda: get_norm_forward_and_per_token_cast_kernel_cuda(
        hidden=7168,
        with_weight=True,
        with_residual=True,
        eps=1e-6,
        out_scale=1.0,
        x_dtype=T.bfloat16,
        out_config=PER_32_CHANNELS,
    ),
    "transpose_scales": lambda: get_batched_transpose_weight_sf_kernel_cuda(128),
    "moe_gate_fwd": lambda: get_moe_topk_gate_forward_kernel_cuda(
        num_topk=6,
        num_routed_experts=256,
        mask_exists=False,
        fix_routing_mask_exists=False,
        unmapped_topk_idx_exists=False,
        to_physical_map_exists=False,
        bias_exists=True,
        image_token_mask_exists=False,
        force_random_exists=False,
        scores_exists=False,
    ),
    "normalize_weight": lambda: get_normalize_weight_kernel_cuda(8),
    "mhc_sinkhorn": lambda: mhc_sinkhorn_fwd_cuda.compile(
        hidden_size=4, repeat=20, eps=1e-6, token_block_size=8
    ),
    "mhc_big_fuse": lambda: mhc_pre_big_fuse_fwd_cuda.compile(
        mhc_mult=4,
        mhc_mult3=24,
        hidden_size=4096,
        rms_eps=1e-6,
        mhc_pre_eps=1e-6,
        mhc_sinkhorn_eps=1e-6,
        mhc_post_mult_value=2.0,
        sinkhorn_repeat=20,
        hidden_block=512,
    ),
    "engram_gate_bwd": lambda: get_engram_gate_bwd_kernel_cuda(4096, 4096**-0.5, SMS),
    "rope_interleaved": lambda: get_rope_kernel_cuda(
        dtype=T.bfloat16,
        positions_dtype=T.int64,
        nheads=64,
        rotary_dim=64,
        has_position_tensor=True,
        batch_is_one=True,
        interleaved=True,
        conjugate=False,
        cos_sin_stride=64,
        x_stride_0=64 * 64,
        x_stride_1=64,
    ),
    **real_tileops.KERNELS,
}


def build_row(row: int) -> object:
    """Have TileLang compile the one kernel of this row."""
    return list(KERNELS.values())[row]()
