"""Record, build elsewhere, and hit."""

import shutil
import subprocess
import sys

import pytest

from tests.support import commands, loopback, stock
from tests.support.commands import tlpool
from tlpool.core import recording

pytestmark = pytest.mark.slow

WRAPPERS = stock.KERNELS / "wrappers.py"


def sums(output):
    return [line for line in output.splitlines() if line.startswith("sum")]


@pytest.mark.parametrize("version", ["0.1.16", "0.1.12"])
def test_a_program_of_four_processes_compiles_nothing_after_its_recording_is_built(tmp_path, version):
    def install():
        (tmp_path / "app.py").write_text(stock.RARE_GC + (stock.KERNELS / "four_processes.py").read_text())
        return [sys.executable, tmp_path / "app.py"]

    record = ["record", "-o", "app.tlrec", "--", *install()]
    settings = {"cwd": tmp_path, "version": version}
    first = tlpool(*record, **settings, TILELANG_DEFAULT_TARGET="c", TILELANG_CACHE_DIR=tmp_path / "first")
    assert sums(first.stdout) == ["sum 1", "sum 4", "sum 9", "sum 16"]
    assert "recorded 4 kernels" in first.stderr  # the last process died of SIGKILL

    (tmp_path / "app.py").unlink()
    shutil.rmtree(tmp_path / "first")
    cache = tmp_path / "built"
    assert "4 built" in tlpool("warm", "app.tlrec", "--cache-dir", cache, **settings).stdout
    assert list(cache.glob(f"{version}/*/kernels/*"))

    # One run shows that stock TileLang compiles nothing, that hits are recorded, and that `check` agrees.
    both = ["record", "-o", "app.tlrec", "--", *commands.TLPOOL, "check", "--cache-dir", cache, "--"]
    # On 0.1.12 a function's first kernel has another key than it has later, so the order is changed.
    settings |= {"OTHER_ORDER": 1}
    second = tlpool(*both, *install(), **settings, TILELANG_DEFAULT_TARGET="c", NO_COMPILING=1)
    assert sorted(sums(second.stdout)) == sorted(sums(first.stdout))
    assert "4 kernels: 4 hit" in second.stderr
    assert "recorded 4 kernels" in second.stderr
    assert len(recording.read(tmp_path / "app.tlrec")) == {"0.1.16": 4, "0.1.12": 6}[version]


def test_a_librarys_public_functions_are_recorded_with_no_gpu_and_built_on_a_cluster(tmp_path, cache):
    path = tmp_path / "a.tlrec"
    tlpool(
        "record", "-o", path, "-g", "H100", "--", sys.executable, WRAPPERS, "meta", TILELANG_CACHE_DIR=cache
    )
    assert not list(cache.glob("*/*/kernels/*"))
    assert [kernel.gpu.name for kernel in recording.read(path)] == ["H100"] * 3
    with loopback.cluster() as cluster:
        cluster.add("H100")
        assert "3 built" in tlpool("warm", path, "--cache-dir", cache, "--address", cluster.address).stdout
    assert "3 hit" in tlpool("check", path, "--cache-dir", cache).stdout


@pytest.mark.gpu
def test_what_was_recorded_and_built_with_no_gpu_runs_on_the_card(tmp_path, cache):
    from tlpool.core import gpus

    path, settings = tmp_path / "a.tlrec", {"TILELANG_CACHE_DIR": cache}
    tlpool(
        "record", "-o", path, "-g", gpus.default().name, "--", sys.executable, WRAPPERS, "meta", **settings
    )
    tlpool("warm", path, **settings)
    real = tmp_path / "real.tlrec"
    both = ["record", "-o", real, "--", *commands.TLPOOL, "check", "--"]
    done = tlpool(*both, sys.executable, WRAPPERS, "cuda", **settings)
    assert ("right results" in done.stdout, "3 kernels: 3 hit" in done.stderr) == (True, True)
    assert [k.identity() for k in recording.read(real)] == [k.identity() for k in recording.read(path)]


def test_a_with_block_records_kernels_from_frozen_memory_tuned_ones_and_nothing_after_it(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import gc, os, pytest, tilelang, tlpool, forms
from tilelang.autotuner import AutoTuner
AutoTuner._benchmark_target = lambda *_, **__: (1.0, None)  # TileLang cannot time a CPU kernel

def tuned():
    AutoTuner._memory_cache.clear()
    jit = tilelang.jit(out_idx=[-1])(forms.lazy.func.orig_func)
    return tilelang.autotune(configs=[{"step": 2.0}, {"step": 3.0}])(jit)(5)

forms.lazy(4)
gc.freeze()  # as a server does once it has started
before = dict(os.environ)
with tlpool.record("cold.tlrec"):
    forms.lazy(4), tuned()
assert gc.get_freeze_count()
AutoTuner._benchmark_target = None
with tlpool.record("saved.tlrec"):
    tuned()
with pytest.raises(tlpool.SetupError, match="Nothing was recorded"), tlpool.record("empty.tlrec"):
    pass
assert dict(os.environ) == before
forms.lazy(6)
tilelang.disable_cache()
with pytest.raises(tlpool.SetupError, match="cache is turned off"), tlpool.record("empty.tlrec"):
    forms.lazy(7)
"""
    )
    env = commands.environment(TILELANG_DEFAULT_TARGET="c", TILELANG_CACHE_DIR=tmp_path / "cache")
    subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=env, check=True)
    cold, saved = (recording.read(tmp_path / name) for name in ("cold.tlrec", "saved.tlrec"))
    assert [(k.request.params[0].shape, bool(k.tuner)) for k in cold] == [((4,), False), *[((5,), True)] * 2]
    assert {k.request.key for k in saved} == {k.request.key for k in cold[1:]}
    assert not (tmp_path / "empty.tlrec").exists()
