"""Symbolic arguments share their variables after the trip to a worker as they did before it."""

import pytest

from tests.support import commands, stock

pytestmark = pytest.mark.slow

KERNELS = """
import tilelang
import tilelang.language as T

ROWS = T.dynamic("rows")

def program(n, m):
    @T.prim_func
    def main(A: T.Tensor((n,), "int32"), B: T.Tensor((m,), "int32")):
        with T.Kernel(n, threads=32) as i:
            B[i + 1] = A[i]
    return main

@tilelang.jit
def offsets(n, m):
    return program(n, m)

def nested(sizes):
    return program(sizes["n"], sizes["more"][0])

def factory(n):
    return lambda m: program(n, m)

def beside_a_global(m):
    return program(ROWS, m)

def like(func, m):
    return program(func.buffer_map[func.params[0]].shape[0], m)
"""
# Each job, and the PrimFunc that it stands for.
JOBS = """
import symbolic as s, tilelang.language as T, tvm
from tlpool import Job

n, twin = T.dynamic("n"), T.dynamic("n")
class Mine(type(n)): pass
mine = Mine("n", "int32")
shared, by_global = s.program(n, n + 1), s.program(s.ROWS, s.ROWS + 1)
JOBS = {
    "arguments": (Job("symbolic:offsets", (n, n + 1)), shared),
    "keywords": (Job("symbolic:offsets", (n,), {"m": n + 1}), shared),
    "containers": (Job("symbolic:nested", ({"n": n, "more": [n + 1]},)), shared),
    "TVM's containers": (Job("symbolic:nested", ({"n": n, "more": tvm.runtime.convert([n + 1])},)), shared),
    "closure": (Job(s.factory(n), (n + 1,)), shared),
    "factory": (Job(Job("symbolic:factory", (n,)), (n + 1,)), shared),
    "PrimFunc": (Job(shared), shared),
    "PrimFunc and variable": (Job("symbolic:like", (shared, n + 1)), shared),
    "PrimFunc and global": (Job("symbolic:like", (by_global, s.ROWS + 1)), by_global),
    "global": (Job("symbolic:beside_a_global", (s.ROWS + 1,)), by_global),
    "global in a closure": (Job((lambda m: lambda: s.beside_a_global(m))(s.ROWS + 1)), by_global),
    "two of one name": (Job("symbolic:offsets", (n, twin + 1)), s.program(n, twin + 1)),
    "subclass": (Job(lambda n, m: isinstance(n, Mine) and s.program(n, m), (mine, mine + 1)), shared),
}
"""
# The module is imported anew, as it is in a worker. A key is made of the printed TIR.
ROUND_TRIP = """
import importlib, sys
from tlpool.adapter.user_code import elaborate, pickling

sent = {name: pickling.dumps(job).data for name, (job, _) in JOBS.items()}
for name, data in sent.items():
    del sys.modules["symbolic"]
    module = None if name == "global in a closure" else importlib.import_module("symbolic")
    job = pickling.loads(data)
    func = elaborate.kernel_of(job, module)
    if not isinstance(func, tvm.tirx.PrimFunc):
        func = getattr(func, "get_tir", func)(*job.args, **job.kwargs)
    if func.script(show_meta=True) != JOBS[name][1].script(show_meta=True):
        print("differs:", name)
"""


@pytest.mark.parametrize("version", ["0.1.16", "0.1.12"])
def test_every_way_to_pass_a_variable_gives_the_callers_program(tmp_path, version):
    (tmp_path / "symbolic.py").write_text(KERNELS)
    printed = stock.python(JOBS + ROUND_TRIP, commands.environment(version), tmp_path)
    assert [line for line in printed.splitlines() if line.startswith("differs")] == []
