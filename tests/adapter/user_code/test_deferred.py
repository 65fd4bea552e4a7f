"""`@tlpool.jit`."""

import inspect
import subprocess
import sys

import pytest

import tlpool
from tests.support import commands, stock


def test_it_looks_like_its_function_and_imports_nothing():
    code = """
    import inspect, pickle, sys, deferring
    kernel = deferring.lazy
    assert pickle.loads(pickle.dumps(kernel)) is kernel
    print(kernel.__name__, kernel.__doc__, inspect.signature(kernel), {"tilelang", "torch"} & {*sys.modules})
    """
    assert stock.python(code) == "lazy Adds one. (n) set()\n"


def test_a_missing_tilelang_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", None)
    kernel = tlpool.jit(inspect.getdoc)
    for use in (kernel, lambda: kernel.compile):
        with pytest.raises(ImportError, match="The kernel getdoc needs TileLang"):
            use()


def test_a_mistyped_option_is_named_at_once():
    with pytest.raises(TypeError, match=r"'outidx'\. Did you mean 'out_idx'"):
        tlpool.jit(outidx=[1])


@pytest.mark.slow
def test_a_pool_builds_it_with_no_import_or_fork_in_the_caller_under_the_key_of_tilelang_jit(tmp_path):
    (tmp_path / "script.py").write_text(
        """
from __future__ import annotations
import os, sys, tlpool, deferring
from concurrent.futures import ThreadPoolExecutor

@tlpool.jit
def mine(x: T.Tensor((3,), "float32")):
    with T.Kernel(1):
        x[0] = 5

jobs = [tlpool.Job(deferring.lazy, (4,)), tlpool.Job(deferring.eager, kwargs={"n": 5}), tlpool.Job(mine)]
forks = []
os.register_at_fork(before=lambda: forks.append(1))
with tlpool.Pool("cpu") as pool:
    by_name = pool.submit(tlpool.Job("forms:eager", [tlpool.Tensor([8], "float32")]), "H100")
    pool.warm(jobs).raise_for_failures()
assert by_name.result().status == "built" and "__global__" in by_name.result().artifacts[0].source
assert not forks and not {"tilelang", "torch", "tvm", "ray", "numpy"} & set(sys.modules)

with ThreadPoolExecutor(8) as threads:
    assert len(set(threads.map(lambda _: id(deferring.lazy.func), range(8)))) == 1
import tilelang, torch
assert (deferring.T, deferring.tilelang) == (tilelang.language, tilelang)
tilelang.JITKernel._compile_and_create_adapter = None
options = {"out_idx": [-1], "pass_configs": {tilelang.PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: True}}
tilelang.jit(**options)(deferring.lazy.__wrapped__)(4)
x, y = torch.zeros(5), torch.zeros(3)
deferring.eager(x), mine(y)
assert (deferring.lazy(4)(torch.ones(4)).sum(), x.sum(), y.sum()) == (8, 10, 5)
"""
    )
    env = commands.environment(TILELANG_DEFAULT_TARGET="c", TILELANG_CACHE_DIR=tmp_path / "cache")
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, check=True)
