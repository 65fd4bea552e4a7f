"""Kernels that take their target and backend from the environment, or fix their own."""

import _ctypes
import ctypes

import tilelang
import tilelang.language as T
from forms import program


def add(n=64, **options):
    return tilelang.compile(program(n), out_idx=[-1], **options)


def scale(**options):
    """Has a symbolic size and a scalar."""
    n = T.dynamic("n")

    @T.prim_func
    def scale(x: T.Tensor((n, 32), "float32"), by: T.float32, y: T.Tensor((n, 32), "float32")):
        with T.Kernel(n, threads=32) as row:
            for i in T.Parallel(32):
                y[row, i] = x[row, i] * by

    return tilelang.compile(scale, out_idx=[-1], **options)


def from_packed(dtype):
    """Only its parameters matter."""

    @T.prim_func
    def convert(x: T.Tensor((64,), "float4_e2m1fn"), y: T.Tensor((64,), dtype)):
        T.evaluate(0)

    return convert


def matmul(**options):
    """On Hopper it uses TMA, so its launcher calls the driver, and over 48 KiB of dynamic shared memory."""
    square, half = (256, 256), "float16"

    @T.prim_func
    def matmul(a: T.Tensor(square, half), b: T.Tensor(square, half), c: T.Tensor(square, half)):
        with T.Kernel(2, 2, threads=128) as (col, row):
            left, right = T.alloc_shared((128, 64), "float16"), T.alloc_shared((64, 128), "float16")
            total = T.alloc_fragment((128, 128), "float32")
            T.clear(total)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(a[row * 128, k * 64], left)
                T.copy(b[k * 64, col * 128], right)
                T.gemm(left, right, total)
            T.copy(total, c[row * 128, col * 128])

    return tilelang.compile(matmul, out_idx=[-1], **options)


def every_kind_of_parameter():
    n = T.dynamic("n")

    @T.prim_func
    def kinds(
        eight: T.Tensor((n, 64), "float8_e4m3fn"),
        four: T.Tensor((2 * n, 64), "float4_e2m1fn"),
        count: T.int32,
        out: T.Tensor((n, 64), "float32"),
    ):
        with T.Kernel(n, threads=64) as row:
            for i in T.Parallel(64):
                out[row, i] = T.cast(eight[row, i], "float32") + count

    return tilelang.compile(kinds)


def on_cpu(**options):
    @T.prim_func
    def double(x: T.Tensor((8,), "float32"), y: T.Tensor((8,), "float32")):
        with T.Kernel(1):
            for i in T.serial(8):
                y[i] = x[i] * 2

    return tilelang.compile(double, **options)


def both(**options):
    """A job with several kernels sends them to be built as TIR."""
    scale(**options), matmul(**options)


def staged():
    """Has static and dynamic shared memory."""

    @T.prim_func
    def staged(x: T.Tensor((8, 64), "float32")):
        with T.Kernel(8, threads=64) as row:
            fixed, tile = T.alloc_shared((64,), "float32", scope="shared"), T.alloc_shared((128,), "float32")
            i = T.get_thread_binding()
            fixed[i] = x[row, i]
            tile[i * 2] = fixed[63 - i]
            x[row, i] = tile[126 - i * 2]

    return tilelang.compile(staged)


def after_starting_the_driver():
    """As a library does that asks the driver itself."""
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0  # the simulation answers for it
    as_native_code_sees_it = ctypes.CDLL("driver", handle=_ctypes.dlopen("libcuda.so.1"))
    assert as_native_code_sees_it.cuInit(0) == 100  # CUDA_ERROR_NO_DEVICE
    return add()
