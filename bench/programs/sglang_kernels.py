"""Runs SGLang's warmup of its TileLang kernels, with DeepSeek V4's arguments, and its other TileLang ops.

The engine does not run that warmup with dummy weights, since it is a part of loading real ones.
"""

import torch
from sglang.kernels.ops.attention.dsa import tilelang_kernel as attention
from sglang.kernels.ops.layernorm import mhc
from sglang.kernels.ops.quantization.act_quant_tilelang import act_quant
from sglang.srt import runtime_context

HIDDEN, STREAMS, EPS, POST, SINKHORN, TOKENS = 4096, 4, 1e-6, 2.0, 20, 8192
MIXES = STREAMS * (2 + STREAMS)


def cuda(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="cuda")


mixing = (cuda(MIXES, STREAMS * HIDDEN), cuda(3), cuda(MIXES), EPS, EPS, EPS, POST, SINKHORN)
norm = {"norm_weight": cuda(HIDDEN, dtype=torch.bfloat16), "norm_eps": EPS}
with (
    runtime_context.get_context().override_server_args(chunked_prefill_size=TOKENS),
    runtime_context.get_parallel().override(tp_group=None),
):
    mhc.prewarm_mhc_pre(cuda(1, STREAMS, HIDDEN, dtype=torch.bfloat16), *mixing, 1, 32, **norm)
    print("reached: the warmup has ended", flush=True)
    for tokens in (1, 16, 300, TOKENS):
        residual = cuda(tokens, STREAMS, HIDDEN, dtype=torch.bfloat16)
        post, comb, x = mhc.mhc_pre(residual, *mixing, **norm)
        residual, post, comb, x = mhc.mhc_fused_post_pre(x, residual, post, comb, *mixing, **norm)
        mhc.mhc_post(x, residual, post, comb)
        mhc.hc_split_sinkhorn(cuda(1, tokens, MIXES), cuda(3), cuda(MIXES))
        act_quant(x)

fp8, int32 = torch.float8_e4m3fn, torch.int32
for width in (512, 576):
    query, keys = cuda(16, 64, width, dtype=torch.bfloat16), cuda(4096, 1, width, dtype=torch.bfloat16)
    attention.tilelang_sparse_fwd(query, keys, cuda(16, 1, 2048, dtype=int32), width**-0.5)
attention.tilelang_fp8_paged_mqa_logits(
    cuda(16, 1, 64, 128, dtype=fp8),
    cuda(1024, 64, 1, 132, dtype=torch.uint8),
    cuda(16, 64),
    cuda(16, dtype=int32),
    cuda(16, 64, dtype=int32),
    deep_gemm_metadata=None,
    max_seq_len=4096,
    clean_logits=False,
)
print("reached: the ops have run", flush=True)
