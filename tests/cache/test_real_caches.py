"""The cache commands on what TileLang and `tlpool tune` really write."""

import os
import re

import pytest

from tests.support import commands, stock
from tests.support.caches import run, tree
from tlpool.compiler import toolchain

pytestmark = pytest.mark.slow

BUILD = """
from tilelang.autotuner.param import AutotuneResult
from pathlib import Path
import kernels
kernel = kernels.rms_norm(T.dynamic("m"), 128)
folder = Path(kernel._tilelang_cache_path).parents[1] / "autotuner" / ("a" * 64)
AutotuneResult(1.0, {"rows": 1}, func=kernel.prim_func, kernel=kernel).save_to_disk(folder)
"""
SWEEP = f"""
gpus = ["cpu"]
[[kernel]]
name = "{stock.KERNELS}/tunable.py:tuned"
reference = "{stock.KERNELS}/tunable.py:doubled"
args = [64]
"""


def entries_of(root):
    return {name: file for name, file in tree(root).items() if re.match(r"0\.1\.|tlpool/", name)}


def test_a_cache_of_both_versions_is_listed_moved_hit_and_pruned(tmp_path, cache, caplog):
    source, sweep, file = tmp_path / "source", tmp_path / "sweep.toml", tmp_path / "all.tlpack"
    for version in ("0.1.12", "0.1.16"):
        path = os.pathsep.join([commands.environment(version)["PYTHONPATH"], str(stock.SAMPLES.parent)])
        stock.build(source, BUILD, env={"PYTHONPATH": path}, cwd=tmp_path)
    by_stock = entries_of(source)
    sweep.write_text(SWEEP)
    commands.tlpool("tune", sweep, "--cache-dir", source, "-j", "1")

    listed = " ".join(run(source, "ls").split())
    signature = "main(float16[?, 128], float16[128], float16[?, 128])"
    for row in ("main sm_90a 0.1.12", f"{signature} sm_90a 0.1.16"):
        assert listed.count(f" {row}") == 2 and f"tuned {row}" in listed
    assert "double(float32[64], float32[64]) cpu" in listed and "tuned double(float32[64]" in listed
    assert "4 kernels, 3 tuning results, 3 saved trials, 2 device binaries, 2 notes" in listed
    assert "all whole" in run(source, "verify")

    assert f"TileLang 0.1.16, nvcc {toolchain.describe().nvcc}" in run(source, "pack", file)
    run(cache, "unpack", file)
    (warning,) = caplog.messages
    assert "need TileLang 0.1.12, linux" in warning and "This machine has TileLang 0.1.16" in warning
    assert {name: data for name, (data, _) in entries_of(cache).items()} == {
        name: data for name, (data, _) in entries_of(source).items()
    }
    stock.assert_hits(
        cache,
        """
        import kernels, tunable
        kernels.rms_norm(T.dynamic("m"), 128)
        target("cpu")
        tilelang.autotuner.AutoTuner._prepare_compile_execution = None  # tuning would fail
        x = torch.rand(64)
        assert torch.equal(tunable.tuned(64)(x), x * 2)
        """,
        cwd=tmp_path,
    )

    printed = run(cache, "prune", "--not-in", sweep, "-j", "1")
    assert "keeps 2 kernels, 1 tuning result, 3 saved trials, 2 notes" in printed
    assert entries_of(cache).keys() == entries_of(source).keys() - by_stock.keys()
