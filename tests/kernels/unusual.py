"""Device code that strains pooling."""

import tilelang
import tilelang.language as T


@tilelang.jit
def two_launches(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=64):
            staged = T.alloc_shared((n,), "float32")
            T.copy(x, staged)
            for i in T.Parallel(n):
                y[i] = staged[n - 1 - i]
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                x[i] = y[i] * 2

    return main


@tilelang.jit
def prints(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            T.print(x[n - 1], msg=f"value }} number {n}")

    return main


@tilelang.jit
def says(first, second):
    @T.prim_func
    def main(x: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            T.print(x[0], msg=first)
            T.print(x[1], msg=second)

    return main


@tilelang.jit
def trigonometry(n, dtype):
    """Large arguments take a slow path, which has a table, and in float64 is not inlined."""

    @T.prim_func
    def main(x: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                x[i] = T.sin(x[i]) + T.cos(x[i] * n)

    return main


@tilelang.jit
def own_source(n):
    source = f"__device__ __noinline__ float helper(float v) {{ return v * {n} + __LINE__; }}\n"

    @T.prim_func
    def main(x: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32, prelude=source):
            x[0] = T.call_extern("float32", "helper", x[1])

    return main


@tilelang.jit
def line_number(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=32):
            x[n - 1] = T.call_extern("int32", "__LINE__ + abs", x[0])

    return main


@tilelang.jit
def architecture_macro(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "int32")):
        with T.Kernel(1, threads=n):
            x[T.get_thread_binding()] = T.call_extern("int32", "__CUDA_HAS_ARCH_SPECIFIC", 90) * 7777

    return main


@tilelang.jit
def half_math(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float16")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                x[i] = T.exp(x[i])

    return main


@tilelang.jit(compile_flags=["--ptxas-options=-O1"])
def own_ptxas_options(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                x[i] = x[i] * x[i] + n

    return main


@tilelang.jit
def any_grid(blocks):
    @T.prim_func
    def main(x: T.Tensor((blocks * 32,), "float32")):
        with T.Kernel(blocks, threads=32) as block:
            for i in T.Parallel(32):
                x[block * 32 + i] = 7

    return main
