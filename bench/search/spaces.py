"""The spaces that are measured whole. Changing one outdates its table."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

KERNELS = Path(__file__).with_name("kernels.py")
BOTH = [False, True]
WARP_SPECIALIZATION = [{"tl.disable_warp_specialized": off} for off in BOTH]


@dataclass(frozen=True)
class Space:
    kernel: str
    reference: str
    arguments: dict
    grid: dict
    keep: Callable[..., bool] = lambda **_: True
    tokens: tuple = (None,)  # the sizes of a dynamic dimension, each of which is a shape

    def configs(self) -> list[dict]:
        points = (dict(zip(self.grid, each, strict=True)) for each in itertools.product(*self.grid.values()))
        return [point for point in points if self.keep(**point)]


def gemm_inputs(tokens: int, params: list) -> list:
    import torch  # in the process that measures

    weight = [int(size) for size in params[1].shape]
    return [torch.randn(tokens, weight[1], dtype=torch.float16), torch.randn(weight, dtype=torch.float16)]


SPACES = {
    # The QKV projection of an 8B model.
    "gemm": Space(
        f"{KERNELS}:gemm",
        f"{KERNELS}:gemm_reference",
        {"N": 6144, "K": 4096},
        {
            "bm": [32, 64, 128, 256],
            "bn": [32, 64, 128, 256],
            "bk": [32, 64, 128],
            "stages": [1, 2, 3, 4],
            "threads": [128, 256],
            "swizzle": [0, 8],
            "staged_output": BOTH,
        },
        lambda bm, bn, threads, **_: 16 <= bm * bn // threads <= 128,  # accumulators in each thread
        tokens=(16, 64, 128, 256, 512, 1024, 2048, 4096),
    ),
    "attention": Space(
        f"{KERNELS}:attention",
        f"{KERNELS}:attention_reference",
        {"batch": 2, "heads": 16, "length": 3072, "dim": 64},
        {
            "bm": [64, 128, 192, 256],
            "bn": [32, 64, 96, 128, 192],
            "stages": [1, 2, 3],
            "threads": [128, 256, 384],
            "q_in_registers": BOTH,
            "staged_weights": BOTH,
            "staged_output": BOTH,
            "pass_configs": WARP_SPECIALIZATION,
        },
        # Each warp group takes whole tiles of 64 rows, and a thread's accumulators fit its registers.
        lambda bm, bn, threads, **_: bm % (threads // 2) == 0 and bm * (bn + 64) // threads <= 192,
    ),
    "reduction": Space(
        f"{KERNELS}:row_norms",
        f"{KERNELS}:row_norms_reference",
        {"M": 1024, "N": 32768},
        {
            "rows": [1, 2, 4, 8, 16],
            "chunk": [128, 256, 512, 1024, 2048, 4096],
            "stages": [0, 1, 2, 3, 4],
            "threads": [32, 64, 128, 256, 512],
            "reduce_each_step": BOTH,
        },
        lambda rows, chunk, threads, **_: 1 <= rows * chunk // threads <= 64,  # elements in each thread
    ),
}
