"""Kernels whose machine code depends on more than their keys."""

import tilelang
import tilelang.language as T
import torch


def program(blocks, prelude=None):
    @T.prim_func
    def main(x: T.Tensor((64,), "float32")):
        with T.Kernel(blocks, threads=1, prelude=prelude) as block:
            x[block] = T.call_extern("float32", "scale", x[block])

    return main


def included(blocks):
    """The header is the working folder's."""
    tilelang.compile(program(blocks), compile_flags=["-include", "scale.h"])


def by_macro():
    tilelang.compile(program(1, "#ifndef BY\n#define BY 1234.5f\n#endif\n#define scale(x) (x * BY)\n"))


def under_callback(factor):
    if factor:
        tilelang.register_cuda_postproc(lambda code, _: code.replace("1234.5", str(factor)))
    by_macro()


def by_gpu():
    """One key on an H100 and on an H200, under unlike callbacks."""
    return under_callback(5678.5 if "H200" in torch.cuda.get_device_name() else None)
