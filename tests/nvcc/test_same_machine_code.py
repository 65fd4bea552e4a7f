"""Pooled builds against stock TileLang's, section by section."""

import random
import re
import subprocess
import tempfile

import pytest

import tlpool
from tests.support import machine_code, stock
from tlpool import Job
from tlpool.core import build_context

pytestmark = pytest.mark.slow

ARCHS = {"A100": "sm_80", "H100": "sm_90a", "B200": "sm_100a"}
SAMPLES = [
    ("gemm", (512, 512, 512)),
    ("gemm", (512, 512, 256)),
    ("rms_norm", (64, 1024)),
    ("rms_norm", (64, 2048)),
    ("attention", (1, 2, 256, 64)),
    ("attention", (1, 2, 256, 32)),
]
UNUSUAL = [
    *((name, (n,)) for name in ("two_launches", "prints", "own_source") for n in (64, 96)),
    *((name, (64,)) for name in ("line_number", "architecture_macro", "half_math", "own_ptxas_options")),
    *(("trigonometry", (64, dtype)) for dtype in ("float32", "float64")),
    ("says", ("one", "three")),
    ("says", ("three", "one")),
]
REAL_ROWS = 14

STOCK_BUILD = """
from concurrent.futures import ThreadPoolExecutor
from importlib import reload
import kernels, unusual
tilelang.JITKernel.__call__ = lambda *_: None

def build(module, rows):
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda row: getattr(module, row[0]).compile(*row[1]), rows))
"""


def warm(cache, jobs, gpus, seed=None, **options):
    order = random.Random(seed).sample(jobs, len(jobs)) if seed else jobs
    with tlpool.Pool(gpus, cache, workers=1, **options) as pool:  # one core, so that batches are large
        report = pool.warm(order)
    report.raise_for_failures()
    return report


def pooled(report):
    return {str(result.job).rpartition(":")[2] for result in report.results if "ptxas" in result.seconds}


def assert_same(cache, stock_cache, count):
    entries = sorted(cache.glob("*/*/kernels/*"))
    assert len(entries) == count
    for entry in entries:
        twin = stock_cache / entry.relative_to(cache)
        assert any(name.startswith(".text") for name in machine_code.sections(entry))
        assert machine_code.sections(entry) == machine_code.sections(twin)
        assert source_lines(entry) == source_lines(twin)
        names = {file.name for file in entry.iterdir()} - {build_context.FILE}  # which TileLang ignores
        assert names == {file.name for file in twin.iterdir()}
        for name in ("device_kernel.cu", "host_kernel.cu", "params.json"):
            assert (entry / name).read_bytes() == (twin / name).read_bytes()
        assert (entry / "executable.so").stat().st_mode == (twin / "executable.so").stat().st_mode
    assert {p.name for p in cache.glob("*/cuda-binaries/*")} <= {
        p.name for p in stock_cache.glob("*/cuda-binaries/*")
    }


def source_lines(entry):
    """The line and address of each row that the line table has for the kernel's own file."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(machine_code.cubin(entry).stream.getvalue())
        file.flush()
        table = subprocess.run(
            ["readelf", "--debug-dump=decodedline", file.name], capture_output=True, text=True
        )
    rows = re.findall(r"^(?:tvm_kernels|device_kernel)\.cu +(\d+) +(\w+)", table.stdout, re.M)
    assert rows
    return rows


def test_own_kernels_on_three_architectures_in_one_pool(tmp_path):
    jobs = [Job(f"{stock.SAMPLES}:{name}", args) for name, args in SAMPLES]
    report = warm(tmp_path / "ours", jobs, list(ARCHS))
    assert all("ptxas" in result.seconds for result in report.results), "some were not pooled"
    assert sum("headers" in result.seconds for result in report.results) >= len(ARCHS), "none was primed"
    # Lowering changes the TIR that a jit object remembers, and so its next key: each type gets new objects.
    calls = f"for arch in {list(ARCHS.values())}: target(arch); build(reload(kernels), {SAMPLES})"
    stock.assert_hits(tmp_path / "ours", STOCK_BUILD + calls)
    stock.build(tmp_path / "stock", STOCK_BUILD + calls)
    assert_same(tmp_path / "ours", tmp_path / "stock", len(SAMPLES) * len(ARCHS))


def test_unusual_device_code_in_either_order(tmp_path):
    jobs = [Job(f"{stock.KERNELS}/unusual.py:{name}", args) for name, args in UNUSUAL]
    stock.build(tmp_path / "stock", f"{STOCK_BUILD}build(unusual, {UNUSUAL})")
    for seed in (None, 1):
        report = warm(tmp_path / f"ours{seed}", jobs, "H100", seed)
        assert_same(tmp_path / f"ours{seed}", tmp_path / "stock", len(jobs))
        assert {"architecture_macro(64)", "prints(96)"} <= pooled(report)
        assert {"two_launches(64)", "line_number(64)", "own_ptxas_options(64)"} <= pooled(report)
        assert not {"own_source(64)", "trigonometry(64, 'float64')"} & pooled(report)


def test_third_party_kernels_are_hit_and_equal_in_either_order(tmp_path):
    jobs = [Job(f"{stock.ROOT}/bench/real.py:build_row", (row,)) for row in range(REAL_ROWS)]
    calls = f"pretend_h100()\nfrom bench import real\nfor row in range({REAL_ROWS}): real.build_row(row)"
    stock.build(tmp_path / "stock", STOCK_BUILD + calls)
    for seed in (None, 1):
        report = warm(tmp_path / f"ours{seed}", jobs, "H100", seed)
        assert len(pooled(report)) > REAL_ROWS / 2
        assert_same(tmp_path / f"ours{seed}", tmp_path / "stock", REAL_ROWS)
    stock.assert_hits(tmp_path / "ours1", STOCK_BUILD + calls)


def test_one_device_source_is_compiled_once_and_no_batch_means_alone(cache):
    def grids(*sizes):
        return [Job(f"{stock.KERNELS}/unusual.py:any_grid", (blocks,)) for blocks in sizes]

    report = warm(cache, [*grids(2, 3, 4), Job(f"{stock.KERNELS}/forms.py:lazy", (8,))], "H100", batch=False)
    assert report.counts["built"] == 4
    assert not pooled(report)
    assert sum("nvcc" in result.seconds for result in report.results) == 2
    (later,) = warm(cache, grids(5), "H100").results
    assert (later.status, "nvcc" in later.seconds) == ("built", False)
