"""Kernels of tlpool's own: one warms a parent process, the other proves a node's toolchain."""

from typing import Any

import tilelang
import tilelang.language as T


def matmul() -> Any:
    """Passes through most of the compiler, so that children find it loaded and initialised."""

    @T.prim_func  # type: ignore[untyped-decorator]
    def tlpool_warm_up(a: T.Tensor((64, 64), "float16"), c: T.Tensor((64, 64), "float32")):  # type: ignore[no-untyped-def,valid-type]
        with T.Kernel(1, threads=128):
            tile = T.alloc_shared((64, 16), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.copy(a[0, 0], tile)
            T.gemm(tile, tile, total, transpose_B=True, clear_accum=True)
            T.copy(total, c)

    return tilelang.compile(tlpool_warm_up, [-1], "tvm_ffi", target={"kind": "cuda", "arch": "sm_90a"})


def tiny() -> Any:
    @T.prim_func  # type: ignore[untyped-decorator]
    def tlpool_trial(a: T.Tensor((1,), "float32")):  # type: ignore[no-untyped-def,valid-type]
        with T.Kernel(1):
            a[0] = 1.0

    return tlpool_trial
