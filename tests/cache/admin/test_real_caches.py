"""The cache commands on what stock TileLang writes, of both versions."""

import pytest

from tests.support import commands, stock
from tests.support.caches import contents, run
from tlpool.adapter import toolchain

pytestmark = pytest.mark.slow

MODULE = """
import tilelang, tilelang.language as T
@tilelang.jit
def fill():
    m = T.dynamic("m")
    @T.prim_func
    def main(x: T.Tensor((m, 32), "float32"), value: T.float32):
        with T.Kernel(m, threads=32) as row:
            for i in T.Parallel(32):
                x[row, i] = value
    return main
"""
# TileLang's tuner needs a GPU to time a config, and none to save a result.
BUILD = """
from pathlib import Path
from tilelang.autotuner.param import AutotuneResult
import mine
kernel = mine.fill()
folder = Path(kernel._tilelang_cache_path).parents[1] / "autotuner" / ("a" * 64)
AutotuneResult(1.0, {"rows": 1}, func=kernel.prim_func, kernel=kernel).save_to_disk(folder)
"""


def test_a_stock_cache_is_listed_moved_hit_and_pruned(tmp_path, cache, caplog):
    source, sweep, file = tmp_path / "source", tmp_path / "sweep.toml", tmp_path / "all.tlpack"
    (tmp_path / "mine.py").write_text(MODULE)
    sweep.write_text('gpus = ["H100"]\n[[kernel]]\nname = "mine.py:fill"')
    for version in ("0.1.12", "0.1.16"):
        path = commands.environment(version)["PYTHONPATH"]
        stock.build(source, BUILD, env={"PYTHONPATH": path}, cwd=tmp_path)

    listed = " ".join(run(source, "ls").split())
    for row in ("main sm_90a 0.1.12", "main(float32[?, 32], float32) sm_90a 0.1.16"):
        assert listed.count(f" {row}") == 2 and f"tuned {row}" in listed
    assert "2 kernels, 2 tuning results, 2 device binaries: all whole" in run(source, "verify")

    assert f"TileLang 0.1.16, nvcc {toolchain.describe().nvcc}" in run(source, "pack", file)
    run(cache, "unpack", file)
    (warning,) = caplog.messages
    assert "need TileLang 0.1.12, linux" in warning and "This machine has TileLang 0.1.16" in warning
    assert contents(cache / "0.1.12") == contents(source / "0.1.12")
    stock.assert_hits(cache, "import mine; mine.fill()", cwd=tmp_path)

    assert "keeps 1 kernel, 1 tuning result, 1 device binary" in run(cache, "prune", "--not-in", sweep, "-j1")
    assert contents(cache / "0.1.16") == contents(source / "0.1.16") and not contents(cache / "0.1.12")
