"""Kernels to tune on a real GPU, with configs that go wrong in each way."""

import os
import time
from pathlib import Path

import tilelang
import tilelang.language as T
import torch

HELPER = r"""
__device__ int misbehave(int vice) {
  if (vice == 1) *(volatile int*)8 = 0;
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do {
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  } while (vice == 2 && now - start < 20000000000ull);  // ends by itself after 20 s
  return 0;
}
"""


@tilelang.jit(out_idx=[-1])
def double(n, threads=256, vice=None, padding=1):
    number = {"fault": 1, "overrun": 2}.get(vice, 0)
    factor = 2.5 if vice == "wrong" else 2.0
    blocks = n // 4096 - (vice == "unwritten")

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(blocks, threads=threads, prelude=HELPER) as block:
            staged = T.alloc_shared((4096 * padding,), "float32")
            if number and block == 0:
                T.call_extern("int32", "misbehave", number)
            for i in T.Parallel(4096):
                staged[i] = x[block * 4096 + i]
            for i in T.Parallel(4096):
                y[block * 4096 + i] = staged[i] * factor

    return main


@tilelang.jit(out_idx=[-1])
def spread(n, rows, threads=256):
    """Its output is much larger than its input. Only the first row is written."""

    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((rows, n), "float64")):
        with T.Kernel(n // 4096, threads=threads) as block:
            for i in T.Parallel(4096):
                y[0, block * 4096 + i] = x[block * 4096 + i]

    return main


def doubled(x):
    return x * 2


def inputs_once_two_measure(params):
    """Holds the first GPU back until a second has work too, and notes each one's card."""
    folder, ends = Path(os.environ["MEASURERS"]), time.monotonic() + 120
    (folder / str(os.getpid())).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    while len(list(folder.iterdir())) < 2 and time.monotonic() < ends:
        time.sleep(0.05)
    return [torch.rand(param.shape) for param in params]


tuned = tilelang.autotune(configs=[{"threads": 32, "padding": 8}, {"threads": 256, "padding": 1}])(double)
