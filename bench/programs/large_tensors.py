"""A test that holds 40 GiB on the GPU."""

import tilelang
import tilelang.language as T
import torch

ROWS, COLUMNS = 1 << 17, 1 << 15  # 8 GiB in half precision


@tilelang.jit(out_idx=[-1])
def scale(rows, columns, factor):
    @T.prim_func
    def main(A: T.Tensor((rows, columns), "float16"), B: T.Tensor((rows, columns), "float16")):
        with T.Kernel(rows, columns // 1024, threads=128) as (row, block):
            for i in T.Parallel(1024):
                B[row, block * 1024 + i] = A[row, block * 1024 + i] * factor

    return main


def test_forty_gib():
    inputs = [torch.randn(ROWS, COLUMNS, device="cuda", dtype=torch.half) for _ in range(3)]
    doubled = scale(ROWS, COLUMNS, 2)(inputs[0])
    expected = inputs[0] * 2
    assert torch.cuda.memory_allocated() >= 40 << 30
    assert torch.equal(doubled, expected)
    assert torch.equal(scale(ROWS, COLUMNS, 1)(inputs[1]), inputs[1])
