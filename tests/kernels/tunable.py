"""Kernels to tune on the `cpu` type, with configs that go wrong in each way, and their references."""

import os
import time
from pathlib import Path

import tilelang
import tilelang.language as T
import torch

# Each launch notes its tag in the file that LAUNCH_LOG names, and then spins for `work` thousand turns.
HELPER = r"""
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
extern "C" int misbehave(int tag, int work, int vice) {
  static int launches;
  if (FILE* log = getenv("LAUNCH_LOG") ? fopen(getenv("LAUNCH_LOG"), "a") : NULL) {
    fprintf(log, "%d\n", tag);
    fclose(log);
  }
  if (vice == 1 || (vice == 5 && getenv("POISONED")) || (vice == 6 && ++launches > 30)) raise(SIGSEGV);
  if (vice == 2) { signal(SIGTERM, SIG_IGN); sleep(25); }
  if (vice == 3) _exit(0);
  if (vice == 7 && getenv("SHORT_OF_MEMORY")) raise(SIGKILL);
  if (vice == 4) setenv("POISONED", "1", 1);
  for (volatile int turn = 0; turn < work * 1000; turn = turn + 1) {}
  return 0;
}
"""
VICES = {"segfault": 1, "hang": 2, "exit": 3, "poisons": 4, "victim": 5, "dies in the final": 6, "killed": 7}


def program(n, work, vice=None, tag=0, factor=2.0):
    assert vice != "does not build", "no such tile"
    written = n - 1 if vice == "unwritten" else n
    factor = {"wrong": 2.5, "nan": float("nan")}.get(vice, factor)
    number = VICES.get(vice, 0)

    @T.prim_func
    def double(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1, prelude=HELPER):
            T.call_extern("int32", "misbehave", tag, work, number)
            for i in T.serial(written):
                y[i] = x[i] * factor

    return double


def wait_for_launch(tag):
    """Configs are measured as they become ready, so one that must come second is held back."""
    ends = time.monotonic() + 120
    while tag is not None and str(tag) not in Path(os.environ["LAUNCH_LOG"]).read_text().split():
        assert time.monotonic() < ends, f"{tag} was never launched"
        time.sleep(0.05)


@tilelang.jit(out_idx=[-1])
def double(n, work=0, vice=None, tag=0, unused=None, after=None):
    wait_for_launch(after)
    return program(n, work, vice, tag)


def doubled(x):
    return x * 2


def raises(x):
    raise ValueError("no such reference")


SPEEDS = [{"work": 3000}, {"work": 100, "pass_configs": {"tl.disable_safe_memory_legalize": True}}]


@tilelang.autotune(configs=SPEEDS)
@tilelang.jit(out_idx=[-1])
def tuned(n, work=0, vice=None):
    return program(n, work, vice)


@tilelang.autotune(configs=[{"work": 100}, {"work": 0, "vice": "hang", "after": 0}])
@tilelang.jit(out_idx=[-1])
def tuned_slowly(n, work=0, vice=None, after=None):
    wait_for_launch(after)
    return program(n, work, vice)


@tilelang.autotune(configs=[{"block_M": size} for size in range(16, 496, 16)])
@tilelang.jit(out_idx=[-1])
def many(n, block_M=16):
    return program(n, 10 if block_M == 128 else 1000 + block_M)


def carved(n):
    from tilelang.carver.roller import Hint

    return [Hint().from_dict({"block": [130, n], "warp": [65, n], "rstep": [32], "use_tc": True})]


def ones(params):
    return [torch.ones(param.shape) for param in params]


# With these inputs and tolerances, a factor of 2.5 passes, and with random inputs it would not.
@tilelang.autotune(
    configs=lambda n: [{"factor": 2.5}, {"factor": 3.0}],
    ref_prog=lambda x: x + 1,
    supply_prog=ones,
    atol=0.6,
)
@tilelang.jit(out_idx=[-1])
def tuned_with_its_own_checks(n, factor=2.0):
    return program(n, 0, factor=factor)


@tilelang.autotune(configs=[{"work": 3000}, {"work": 100}])
@tilelang.jit
def eager(x, work=0):
    n = T.const("n")
    x: T.Tensor((n,), T.float32)
    y = T.empty((n,), T.float32)
    with T.Kernel(1, prelude=HELPER):
        T.call_extern("int32", "misbehave", 0, work, 0)
        for i in T.serial(n):
            y[i] = x[i] * 2
    return y


@tilelang.jit
def in_place(n, factor):
    """Crashes if it is launched on its own output, which random inputs in [-1, 1] never look like."""

    @T.prim_func
    def grow(x: T.Tensor((n,), "float32")):
        with T.Kernel(1, prelude=HELPER):
            for i in T.serial(n):
                if x[i] > 1:
                    T.call_extern("int32", "misbehave", 0, 0, 1)
                x[i] = x[i] * factor

    return grow


def doubles_in_place(x):
    x.mul_(2)


def judge(outputs, expected):
    (got,), (wanted,) = outputs, expected
    assert torch.equal(got, wanted)


judged_in_place = tilelang.autotune(
    configs=[{"factor": 2.0}, {"factor": 3.0}], ref_prog=doubles_in_place, manual_check_prog=judge
)(in_place)


@tilelang.jit(out_idx=[-1])
def any_length(factor=2.0):
    return program(T.dynamic("n"), 0, factor=factor)


def five_numbers(params):
    return [torch.rand(5)]
