"""Tuning that is troubled by something other than its configs."""

import os
import time
from pathlib import Path

import tilelang
import torch
from tunable import program


def troubled_inputs(params):
    """Takes its next trouble from the file that TROUBLES names, until there is none."""
    file = Path(os.environ["TROUBLES"])
    trouble, _, rest = file.read_text().partition(" ")
    file.write_text(rest)
    if trouble == "hang":
        time.sleep(60)
    if trouble == "raise":
        raise ConnectionError("the data set is away")
    return [torch.ones(param.shape) for param in params]


@tilelang.autotune(configs=[{"work": 100}])
@tilelang.jit(out_idx=[-1])
def tuned(n, work=0, vice=None):
    if vice == "full disk":
        Path("/dev/full").write_text("x")
    return program(n, work, vice)


@tilelang.autotune(configs=[{"work": 100}], do_not_specialize=["n", "work"])
@tilelang.jit(out_idx=[-1])
def one_key(n, work=0):
    return program(n, work)
