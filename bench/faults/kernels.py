"""The campaign's kernels: as cheap as can be, and each with a device source of its own."""

import os
import subprocess
import tempfile
import time

import tilelang
import tilelang.language as T

SIZE = 31  # odd, since TileLang 0.1.12 cannot compile a vector addition for the CPU


@tilelang.jit(out_idx=[1])
def add(step):
    @T.prim_func
    def main(x: T.Tensor((SIZE,), "float32"), y: T.Tensor((SIZE,), "float32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(SIZE):
                y[i] = x[i] + step

    return main


def ask(*steps):
    if not steps:
        raise ValueError("this job is meant to fail")
    return [add(step) for step in steps]


def hang():
    time.sleep(600)


def crash():
    os._exit(3)


def litter():
    """Leaves a file, a process and much output, and fails."""
    tempfile.mkstemp()
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("x" * 200_000)
