"""Callers as they come: a notebook, many threads, asyncio, and one that holds the GPU."""

import json

import pytest

from tests.support import stock

pytestmark = pytest.mark.slow

KERNEL = """
@tilelang.jit(out_idx=[-1])
def add(n):
    @T.prim_func
    def main(x: T.Tensor((n,), "float32"), y: T.Tensor((n,), "float32")):
        with T.Kernel(1):
            for i in T.serial(n):
                y[i] = x[i] + STEP  # café
    return main
"""
CELLS = {
    "imports": """
import asyncio, concurrent.futures, signal, threading, time, torch, tilelang, tilelang.language as T, tlpool
from tlpool import Job
tilelang.JITKernel._compile_and_create_adapter = None
seen = {}
def added(result):
    return result.load()(torch.zeros(result.job.args[0]))[0].item()
""",
    "a pool made by a thread that then ends": """
with concurrent.futures.ThreadPoolExecutor(1) as maker:
    pool = maker.submit(tlpool.Pool, "cpu", workers=2).result()
""",
    "a kernel": KERNEL.replace("STEP", "1"),
    "its job": "seen['first'] = added(pool.submit(Job(add, (4,))).result())",
    "the kernel, edited": KERNEL.replace("STEP", "2"),
    "the job again": "seen['edited'] = added(pool.submit(Job(add, (4,))).result())",
    "a mistake": """
def wrong():
    return add(4, 5, 6)
seen['mistake'] = pool.submit(Job(wrong)).result().error
""",
    "threads": """
together = threading.Barrier(16)
def ask(n):
    together.wait()
    job = Job(add, (5 + n % 2,))
    return pool.warm([job]).results[0] if n % 3 else pool.submit(job).result()
with concurrent.futures.ThreadPoolExecutor(16) as threads:
    results = list(threads.map(ask, range(16)))
seen['threads'] = [[r.status, r.artifacts[0].params[0].shape[0]] for r in results]
""",
    "asyncio": """
def sleeps():
    time.sleep(600)
results = await asyncio.gather(*(asyncio.wrap_future(pool.submit(Job(add, (n,)))) for n in (4, 5)))
slow = pool.submit(Job(sleeps))
try:
    await asyncio.wait_for(asyncio.wrap_future(slow), 0.5)
except TimeoutError:
    seen['asyncio'] = [r.status for r in results] + [slow.cancelled()]
""",
    "the stop button": """
threading.Timer(1, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
try:
    pool.warm([Job(sleeps)] * 4)
except KeyboardInterrupt:
    seen['after stop'] = pool.submit(Job(add, (4,))).result(120).status
""",
}
# The pool is never closed, as when a notebook's kernel is shut down.
NOTEBOOK = f"""
import json
from IPython import InteractiveShell
shell = InteractiveShell.instance()
for cell in {list(CELLS.values())!r}:
    shell.run_cell(cell).raise_error()
print(json.dumps(shell.user_ns["seen"]))
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    env = {"TILELANG_CACHE_DIR": f"{folder}/cache", "TILELANG_DEFAULT_TARGET": "c", "IPYTHONDIR": str(folder)}
    return json.loads(stock.python(NOTEBOOK, env, folder).splitlines()[-1])


def test_a_notebooks_kernel_is_built_and_again_after_its_cell_is_edited(seen):
    assert (seen["first"], seen["edited"]) == (1, 2)


def test_an_error_shows_the_line_of_its_cell(seen):
    assert "return add(4, 5, 6)" in seen["mistake"]


def test_each_of_many_threads_gets_its_own_result_and_a_key_is_built_once(seen):
    assert [size for _, size in seen["threads"]] == [5, 6] * 8
    assert sorted(status for status, _ in seen["threads"]) == ["built"] * 2 + ["cached"] * 14


def test_asyncio_awaits_jobs_and_its_timeout_cancels_one(seen):
    assert seen["asyncio"] == ["cached", "cached", True]


def test_an_interrupt_cancels_its_jobs_and_leaves_the_pool_usable(seen):
    assert seen["after stop"] == "cached"


@pytest.mark.gpu
def test_a_caller_with_cuda_live_builds_and_then_runs_what_it_built(cache):
    stock.python(
        """
        import torch, tilelang, tlpool, forms
        x = torch.ones(64, device="cuda")
        assert forms.lazy(64)(x)[0] == 2
        with tlpool.Pool() as pool:
            report = pool.warm([tlpool.Job(forms.lazy, (64,), {"step": 2.0}), tlpool.Job(forms.eager, (x,))])
        assert report.counts["built"] == 2, report
        tilelang.JITKernel._compile_and_create_adapter = None
        assert report.results[0].load()(x)[0] == forms.lazy(64, step=2.0)(x)[0] == 3
        assert torch.equal(forms.eager(x), x)
        """,
        {"TILELANG_CACHE_DIR": str(cache)},
    )
