"""Runs vLLM's warmup of its TileLang kernels, with DeepSeek V4's arguments, and then their ops."""

import torch
from vllm.config import SchedulerConfig, VllmConfig
from vllm.model_executor.kernels.mhc import tilelang as ops
from vllm.model_executor.kernels.mhc import tilelang_kernels as kernels
from vllm.utils.deep_gemm import is_deep_gemm_supported

HIDDEN, STREAMS, EPS, POST, SINKHORN, TOKENS = 4096, 4, 1e-6, 2.0, 20, 8192
MIXES = STREAMS * (2 + STREAMS)


def cuda(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, device="cuda")


scheduler = SchedulerConfig(max_num_batched_tokens=TOKENS, max_model_len=TOKENS, is_encoder_decoder=False)
config, sizes = VllmConfig(scheduler_config=scheduler), {"hidden_size": HIDDEN, "hc_mult": STREAMS}
kernels._MHC_PRE_BIG_FUSE_TILELANG_KERNEL.warmup(
    config,
    **sizes,
    use_norm_weight=True,
    include_pre_gemm_splits=is_deep_gemm_supported(),
    include_broadcast_splits=True,
    rms_eps=EPS,
    hc_pre_eps=EPS,
    hc_sinkhorn_eps=EPS,
    hc_post_mult_value=POST,
    sinkhorn_repeat=SINKHORN,
    norm_eps=(EPS, EPS),
    broadcast_norm_eps=EPS,
)
kernels._HC_PRENORM_GEMM_TILELANG_KERNEL.warmup(config, **sizes, n_out=MIXES)
kernels._MHC_POST_TILELANG_KERNEL.warmup(**sizes)
kernels._MHC_FUSED_TILELANG_KERNEL.warmup(config, **sizes)
kernels._HC_HEAD_FUSED_TILELANG_KERNEL.warmup(**sizes, rms_eps=EPS, hc_eps=EPS)
print("reached: the warmup has ended", flush=True)

mixing = (cuda(MIXES, STREAMS * HIDDEN), cuda(3), cuda(MIXES), EPS, EPS, EPS, POST, SINKHORN)
norm = {"norm_weight": cuda(HIDDEN, dtype=torch.bfloat16), "norm_eps": EPS}
for tokens in (1, 16, 300, TOKENS):
    x = cuda(tokens, HIDDEN, dtype=torch.bfloat16)
    residual, *_ = ops.mhc_pre_broadcast_tilelang(x, *mixing, **norm, fn_broadcast=cuda(MIXES, HIDDEN))
    post, comb, x = ops.mhc_pre_tilelang(residual, *mixing, **norm)
    residual, post, comb, x = ops.mhc_fused_post_pre_tilelang(x, residual, post, comb, *mixing, **norm)
    residual = ops.mhc_post_tilelang(x, residual, post, comb)
    ops.hc_head_fused_kernel_tilelang(
        residual, cuda(STREAMS, STREAMS * HIDDEN), cuda(1), cuda(STREAMS), EPS, EPS
    )
print("reached: the ops have run", flush=True)
