"""The kernels of a small library. Each size is another kernel."""

import tilelang
import tilelang.language as T
import torch


@tilelang.jit(out_idx=[-1])
def plus_one(n, threads=32):
    @T.prim_func
    def main(A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(n):
                B[i] = A[i] + 1

    return main


@tilelang.jit
def count_into(n):
    @T.prim_func
    def main(Sizes: T.Tensor((n,), "int32"), Copied: T.Tensor((n,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=32):
            T.copy(Sizes, Copied)
            for i in T.Parallel(n):
                T.atomic_add(Total[0], Sizes[i])

    return main


@tilelang.autotune(configs=[{"threads": 32}, {"threads": 64}])
@tilelang.jit(out_idx=[-1])
def tuned(n, threads=32):
    return plus_one.get_tir(n, threads)


def run(n):
    x = torch.randn(n, device="cuda")
    return x, plus_one(n)(x)
