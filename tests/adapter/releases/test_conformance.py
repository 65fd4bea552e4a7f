"""What must hold on every known release of TileLang. `scripts/conformance RELEASE` runs it on one."""

import json
import shutil
import sys
from types import SimpleNamespace

import pytest

from tests.support import commands, machine_code, stock
from tlpool.cache import entries
from tlpool.cache.store import Cache
from tlpool.process import limits

pytestmark = pytest.mark.slow

# Each form as a job, and as the call that a program makes.
FORMS = {
    "lazy": ("Job('forms:lazy', (32,))", "forms.lazy(32)"),
    "eager": ("Job('forms:eager', (Tensor((34,), 'float32'),))", "forms.eager.compile(meta(34))"),
    "forwarding": (
        "Job('forms:forwarding', (Tensor((34,), 'float32'),))",
        "forms.forwarding.compile(meta(34))",
    ),
    "called": ("Job('forms:called', (Tensor((34,), 'float32'),))", "forms.eager.compile(meta(34))"),
    "factory": (
        "Job(Job('forms:factory', (36, DType('float16'))), (3.0,))",
        "forms.factory(36, T.float16)(3.0)",
    ),
    "prim func": ("Job('forms:PRIM_FUNC', out_idx=1)", "tilelang.compile(forms.PRIM_FUNC, out_idx=1)"),
    "deferred": ("Job('deferring:lazy', (4,))", "tilelang.jit(deferred, **deferred_options)(4)"),
    "asks the device": ("Job('forms:asks_the_device')", "forms.lazy(132, step=9.0)"),
    "autotune": (
        "Job('forms:tuned_on_any_release', (50,))",
        "forms.tuned_on_any_release.jit_impl(50, step=6.0)",
    ),
    "autotuner": ("Job('forms:tuned_inside')", "tilelang.compile(forms.program(51, step=4.0), out_idx=[-1])"),
    "gemm": ("Job('kernels:gemm', (512, 512, 512))", "kernels.gemm(512, 512, 512)"),
    "norm": ("Job('kernels:rms_norm', (64, 1024))", "kernels.rms_norm(64, 1024)"),
    "two launches": ("Job('unusual:two_launches', (64,))", "unusual.two_launches(64)"),
}
BUILD = f"""
import json, sys, tlpool
from tlpool import Job, Tensor
from tlpool.jobs import DType

jobs = [{", ".join(job for job, _ in FORMS.values())}]
with tlpool.Pool("H100", sys.argv[1], workers=1) as pool:  # one core, so that batches form
    results = pool.warm(jobs).results
    again = pool.warm(jobs).counts["cached"]
    tuned = [pool.tune(Job("forms:tuned_on_any_release", (n,)), gpu="cpu") for n in (7, 9)]
import torch
print(json.dumps({{
    "errors": [result.error for result in (*results, *tuned)],
    "entries": [str(result.artifacts[0].path) for result in results if result.ok],
    "phases": sorted({{phase for result in results for phase in result.seconds}}),
    "again": again,
    "winners": [result.config["step"] for result in tuned if result.ok],
    "loaded": results[0].ok and results[0].load().get_kernel_source() == results[0].artifacts[0].source,
    "launched": tuned[0].ok and tuned[0].load()(torch.zeros(7)).tolist(),
}}))
"""
CALLS = f"""
import json, torch, tilelang, tilelang.language as T
sys.modules.pop("tlpool")
import deferring, forms, kernels, unusual
deferring.T, deferred, deferred_options = T, deferring.lazy.__wrapped__, deferring.lazy._options
meta = lambda n: torch.empty(n, device="meta")
made = [{", ".join(call for _, call in FORMS.values())}]
print(json.dumps([kernel._tilelang_cache_path for kernel in made]))
"""
PROGRAM = [sys.executable, "-c", stock.RARE_GC + "import forms; forms.lazy(32), forms.lazy(70)"]


@pytest.fixture(scope="module", params=commands.tested_releases())
def release(request, tmp_path_factory):
    version, folder = request.param, tmp_path_factory.mktemp("release")
    path = f"{commands.environment(version)['PYTHONPATH']}:{stock.SAMPLES.parent}"
    cache, env = folder / "cache", {"PYTHONPATH": path}

    def tlpool(*words, cache=cache, **options):
        return commands.tlpool(*words, cwd=folder, version=version, TILELANG_CACHE_DIR=cache, **options)

    printed = stock.python(f"import sys; sys.argv.append({str(cache)!r})\n{BUILD}", env, folder)
    built = json.loads(printed.splitlines()[-1])
    assert built["errors"] == [None] * len(built["errors"])
    assert [path.name for path in cache.glob("0*")] == [version]
    return SimpleNamespace(version=version, cache=cache, env=env, tlpool=tlpool, **built)


@pytest.fixture(scope="module")
def stocks(release, tmp_path_factory):
    """The cache of a stock compile of every form, and each form's entry in it."""
    cache = tmp_path_factory.mktemp("stock")
    return cache, json.loads(stock.build(cache, CALLS, env=release.env).splitlines()[-1])


def test_every_form_is_pooled_and_a_rerun_finds_it(release):
    assert "ptxas" in release.phases  # only a pooled build has this phase
    assert release.again == len(FORMS)


def test_stock_tilelang_hits_every_form_and_every_winner(release):
    # The second call of a function can have another key than its first.
    winners = """
target("cpu")
print([forms.tuned_on_any_release(n)(torch.zeros(n))[0].item() for n in (7, 9)])
"""
    printed = stock.assert_hits(release.cache, CALLS + winners, env=release.env, cwd=release.cache.parent)
    assert printed.splitlines()[-1] == str(release.winners)


@pytest.mark.parametrize("form", FORMS)
def test_the_machine_code_equals_stocks(release, stocks, form):
    ours, theirs = (paths[list(FORMS).index(form)] for paths in (release.entries, stocks[1]))
    assert any(name.startswith(".text") for name in machine_code.sections(ours))
    assert machine_code.sections(ours) == machine_code.sections(theirs)


def test_the_cache_has_every_file_that_stocks_has(release, stocks):
    ours, theirs = (
        {p.relative_to(root) for p in root.glob("0*/**/*")} for root in (release.cache, stocks[0])
    )
    assert {path for path in theirs - ours if ".staging" not in path.parts} == set()
    assert any(entries.BINARIES in path.parts for path in theirs)


def test_a_result_loads(release):
    assert release.loaded
    assert release.launched == release.winners[:1] * 7


def test_a_recording_is_checked_and_built_and_its_program_then_hits(release):
    release.tlpool("record", "-g", "H100", "-o", "a.tlrec", "--", *PROGRAM)
    assert "miss a.tlrec:add(float32[70]" in release.tlpool("check", "a.tlrec", status=1).stdout
    assert "1 built, 1 cached" in release.tlpool("warm", "a.tlrec").stdout
    release.tlpool("check", "a.tlrec")
    release.tlpool("check", "--", *PROGRAM, TILELANG_DEFAULT_TARGET='{"kind": "cuda", "arch": "sm_90a"}')


def test_a_kernel_with_layouts_of_its_own_is_built_from_a_recording_as_stock_builds_it(release, tmp_path):
    ours, theirs, program = tmp_path / "ours", tmp_path / "theirs", "import layouts; layouts.compile_all()"
    release.tlpool("record", "-g", "H100", "-o", "layouts.tlrec", "--", sys.executable, "-c", program)
    assert "5 built" in release.tlpool("warm", "layouts.tlrec", cache=ours).stdout
    stock.build(theirs, program, env=release.env)
    sources = list(theirs.glob("*/*/kernels/*/device_kernel.cu"))
    assert len(sources) == 5
    assert [(ours / file.relative_to(theirs)).read_text() for file in sources] == [
        file.read_text() for file in sources
    ]


def test_the_cache_commands_keep_and_move_whole_entries(release, stocks, tmp_path):
    def files(root):
        return {path.relative_to(root): path.read_bytes() for path in root.glob("0*/**/*") if path.is_file()}

    source, copy = stocks[0], tmp_path / "copy"
    for root in (source, release.cache):
        release.tlpool("cache", "verify", cache=root)
    assert release.tlpool("cache", "ls", cache=source).stdout.count(f" {release.version} ") == len(
        set(stocks[1])
    )
    release.tlpool("cache", "pack", tmp_path / "a.tlpack", cache=source)
    release.tlpool("cache", "unpack", tmp_path / "a.tlpack", cache=copy)
    assert files(copy) == files(source)
    release.tlpool("cache", "prune", "--max-size", "1B", cache=copy)
    assert files(copy) == {}


@pytest.mark.parametrize(
    "pattern", ["*/kernels/*/executable.so", "*/kernels/*/params.*", "*-binaries/**/*.cubin"]
)
def test_a_file_cut_short_is_found(release, cache, pattern):
    shutil.copytree(release.cache, cache)
    file = next(cache.glob(f"0*/{pattern}"))
    entry = str((file if file.parent.name == entries.BINARIES else file.parent).relative_to(cache))
    assert Cache([cache]).find(entry)
    file.write_bytes(file.read_bytes()[:-1])
    assert Cache([cache]).examine(entry).damage
    assert Cache([cache]).find(entry) is None
    assert not list(cache.glob(f"{entry}*"))


def test_every_speedup_is_on(release):
    code = "from tlpool.adapter.releases import speedups; print(*sorted(speedups.on()))"
    assert stock.python(code, release.env).split() == sorted(limits.SPEEDUPS)
