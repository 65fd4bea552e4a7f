"""The half of real.py that is the work of TileOPs. Unlike TileKernels, it also runs on TileLang 0.1.12."""

from collections.abc import Callable

from tileops._kernels.attention.gqa.decode import gqa_decode_no_split_kernel
from tileops._kernels.attention.gqa.dense import _gqa_dense_ws_kernel, _gqa_sw_fwd_wgmma_pipelined_kernel
from tileops._kernels.attention.mla.decode import _mla_decode_ws_kernel
from tileops._kernels.convolution.conv1d import _conv1d_pointwise_kernel
from tileops._kernels.convolution.conv2d import _conv2d_kernel
from tileops._kernels.elementwise.dropout import _make_dropout_kernel
from tileops._kernels.elementwise.where import _make_where_kernel
from tileops._kernels.gemm.bmm import _bmm_kernel
from tileops._kernels.gemm.dense import _gemm_fp8_kernel, _gemm_kernel
from tileops._kernels.gemm.grouped.general import _grouped_gemm_kernel
from tileops._kernels.linear_attention.gla.chunk_fwd import _gla_fwd_output_kernel
from tileops._kernels.mamba.ssd_chunk_scan import _ssd_chunk_scan_fwd_kernel
from tileops._kernels.moe.fused_topk import _fused_topk_kernel
from tileops._kernels.norm.fused_add_norm import _fused_add_layer_norm_kernel
from tileops._kernels.norm.layer_norm import _layer_norm_kernel
from tileops._kernels.norm.rms_norm import _rms_norm_kernel
from tileops._kernels.reduction.argreduce import _argreduce_cta_kernel
from tileops._kernels.reduction.cumulative import _row_scan_kernel
from tileops._kernels.reduction.softmax import _softmax_kernel_single
from tileops._kernels.rope import _make_rope_neox_2d

SMS = 132  # of an H100 SXM
SHARED_BYTES = 232448  # the most that one block can opt in to

# Most take the problem in one call and the tiling in a second.
KERNELS: dict[str, Callable[[], object]] = {
    "rms_norm": lambda: _rms_norm_kernel(4096, 4096, 4096, 1e-6, "bfloat16", True, SMS, SHARED_BYTES)(
        block_m=1, threads=128
    ),
    "bmm": lambda: _bmm_kernel(8, 1024, 1024, 1024, "float16")(),
    "layer_norm": lambda: _layer_norm_kernel(4096, 4096, 1e-5, "bfloat16", True, True, SMS)(
        block_m=1, threads=128
    ),
    "add_layer_norm": lambda: _fused_add_layer_norm_kernel(4096, 4096, 1e-5, "float16")(
        block_m=1, threads=128
    ),
    "gemm": lambda: _gemm_kernel(4096, 4096, 4096, False, True, "bfloat16", sm_count=SMS)(
        num_stages=4, panel_size=16
    ),
    "gemm_fp8": lambda: _gemm_fp8_kernel(4096, 4096, 7168, "float8_e4m3fn", "bfloat16", block_scaled=True)(),
    "grouped_gemm": lambda: _grouped_gemm_kernel(16384, 16, 4096, 4096, False, True, "float16")(
        block_m=64, block_n=256, block_k=64, num_stages=2, threads=128
    ),
    "gqa_prefill": lambda: _gqa_dense_ws_kernel(4, 32, 8, 128, True, 128**-0.5, 0.0, "float16"),
    "gqa_window": lambda: _gqa_sw_fwd_wgmma_pipelined_kernel(2, 32, 8, 4096, 128, True, 1024, -1)(
        block_m=128, block_n=128, num_stages=3, threads=256
    ),
    "gqa_decode": lambda: gqa_decode_no_split_kernel(32, 32, 8, 128, 128**-0.5, 0.0, "float16")(
        block_H=64, block_N=128, num_stages=2, threads=128
    ),
    "mla_decode": lambda: _mla_decode_ws_kernel(32, 128, 1, 8192, 512, 64)(
        block_H=64, block_N=64, num_split=2, num_stages=1, threads=384
    ),
    "softmax": lambda: _softmax_kernel_single(4096, 4096, "softmax", "float16", "float16")(
        block_m=1, threads=256
    ),
    "cumsum": lambda: _row_scan_kernel(4096, 4096, "sum", "float32", "float32", threads=128)(),
    "argmax": lambda: _argreduce_cta_kernel(1024, 32768, "argmax", "float16", 4)(threads=1024),
    "where": lambda: _make_where_kernel(4096 * 4096, "float16")(256, 8),
    "dropout": lambda: _make_dropout_kernel(4096 * 4096, "bfloat16", 0.1)(256, 8),
    "conv1d_pointwise": lambda: _conv1d_pointwise_kernel(8, 512, 2048, 1024, True)(
        block_m=64, block_n=128, block_k=128, num_stages=3, threads=128, enable_rasterization=True
    ),
    "conv2d": lambda: _conv2d_kernel(32, 128, 17, 17, 192, 1, 7, 1, 1, 0, 3, 1, 1, True)(
        block_m=64, block_n=64, block_k=64, num_stages=3, threads=128, enable_rasterization=False
    ),
    "rope_neox": lambda: _make_rope_neox_2d(2, 4096, 32, 128, "bfloat16")(256, 8),
    "ssd_chunk_scan": lambda: _ssd_chunk_scan_fwd_kernel(2, 16, 256, 64, 64, 128, 1)(
        block_l=64, block_p=64, block_n=64, block_s=64, threads=128, num_stages=3
    ),
    "gla_output": lambda: _gla_fwd_output_kernel(2, 4096, 16, 128, 128, 64, 128**-0.5, "bfloat16")(
        threads=128
    ),
    "fused_topk": lambda: _fused_topk_kernel(4096, 128, 8, "softmax", "bfloat16", renormalize=True)(16),
}


def build_row(row: int) -> object:
    return list(KERNELS.values())[row]()
