"""Each cause of a miss, and of a recording that cannot be built, is provoked and must be named."""

import json
import shutil
import subprocess
import sys
import types

import psutil
import pytest

from tests.support import commands, stock
from tests.support.commands import tlpool
from tlpool.adapter import toolchain
from tlpool.core import recording

pytestmark = pytest.mark.slow

BUILT = """
plain(), asserts(), includes()
includes("absent.h")
tilelang.register_cuda_postproc(lambda code, _: code)
plain(7.0)
"""
# In this order, from another folder.
CHANGED = {
    "plain()": None,
    "plain(2.0)": (
        "TIR (- in the cache, + asked for):\n"
        "  - y[i] = x[i] + T.float32(1.0)\n"
        "  + y[i] = x[i] + T.float32(2.0)"
    ),
    "plain(target={'kind': 'cuda', 'arch': 'sm_80'})": "target: sm_80 asked for, sm_90a in the cache",
    "plain(compile_flags=['-DX'])": 'compile flags: ["-DX"] asked for, unset in the cache',
    "plain(pass_configs={'tl.enable_fast_math': True})": (
        "pass config tl.enable_fast_math: true asked for, unset in the cache"
    ),
    "asserts()": "install path: FOLDER/second asked for, FOLDER/first in the cache",
    "includes()": "install path: FOLDER/second asked for, FOLDER/first in the cache",
}


def python(calls):
    return "--", sys.executable, "-c", f"{stock.RARE_GC}from variants import *\n{calls}"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    cache = folder / "cache"
    for name in ("first", "second"):
        (folder / name).mkdir()
        (folder / name / "own.h").touch()
        shutil.copy(stock.KERNELS / "variants.py", folder / name)

    def run(*words, cwd=folder, **options):
        return tlpool(*words, cwd=cwd, **{"TILELANG_CACHE_DIR": cache, **options})

    def rows(*words, **options):
        run(*words, "--report", "report.json", status=1, **options)
        return json.loads((folder / "report.json").read_text())["results"]

    record = ("record", "-g", "H100", "-o")
    run(*record, "../built.tlrec", *python(BUILT), cwd=folder / "first")
    # It ends by asking what no profile can answer, and hiding the error.
    guess = "try: torch.cuda.temperature()\nexcept Exception: plain(8.0)"
    calls = "\n".join([*CHANGED, "op(torch.empty(64, device='meta'))", guess])
    changed = run(*record, "../changed.tlrec", *python(calls), cwd=folder / "second", status=2)
    warmed = rows("warm", "built.tlrec")
    return types.SimpleNamespace(
        folder=folder, cache=cache, run=run, rows=rows, warmed=warmed, changed=changed
    )


def other_nvcc():
    for nvcc in commands.OTHER_NVCC.glob("nvidia/*/bin/nvcc"):
        if subprocess.check_output([nvcc, "-V"]) != subprocess.check_output([toolchain.find_nvcc(), "-V"]):
            return nvcc.parents[1]
    pytest.skip("needs a second version of nvcc, which scripts/setup installs beside a system's")


def test_a_missing_header_is_named_and_a_kernel_recorded_under_a_callback_is_refused(site):
    assert [row["status"] for row in site.warmed] == ["built"] * 3 + ["failed"] * 2
    assert f"{site.folder}/first/absent.h" in site.warmed[3]["error"].splitlines()[0]
    assert "recorded while tilelang_callback_cuda_postproc was registered" in site.warmed[4]["error"]


def test_with_no_gpu_an_allocation_is_an_error_and_a_fake_path_a_warning(site):
    assert "error: torch.cuda.temperature() needs a real GPU" in site.changed.stderr
    assert "warning: The op variants::op took its fake path" in site.changed.stderr
    assert len(recording.read(site.folder / "changed.tlrec")) == len(CHANGED)  # and not the guess


def test_target_flags_install_path_and_tir_are_named(site):
    rows = site.rows("check", "changed.tlrec")
    by_key = {row["key"]: row for row in rows}
    for kernel, cause in zip(recording.read(site.folder / "changed.tlrec"), CHANGED.values(), strict=True):
        row = by_key[kernel.request.key]
        assert row["status"] == ("miss" if cause else "hit")
        assert row["reasons"][1:] == ([cause.replace("FOLDER", str(site.folder))] if cause else [])


def test_another_nvcc_is_named_by_check_and_by_a_builder(site, tmp_path):
    checked = site.rows("check", "built.tlrec", CUDA_HOME=other_nvcc())[0]
    recorded = recording.read(site.folder / "built.tlrec")[0].request.toolchain["nvcc"]
    assert checked["reasons"][1].startswith("nvcc: ")
    assert checked["reasons"][1].endswith(f" asked for, {recorded} in the cache")
    built = site.rows("warm", "built.tlrec", "--cache-dir", tmp_path, CUDA_HOME=other_nvcc())
    assert {row["status"] for row in built} == {"failed"}
    assert "another key. nvcc: " in built[0]["error"]


def test_another_tilelang_is_named_by_check_and_by_a_builder(site, tmp_path):
    checked = site.rows("check", "built.tlrec", version="0.1.12")[0]
    assert [each.split(", so")[0] for each in checked["reasons"]] == [
        "TileLang version: 0.1.12 here, 0.1.16 in the recording"
    ]
    built = site.rows("warm", "built.tlrec", "--cache-dir", tmp_path, version="0.1.12")
    assert {row["status"] for row in built} == {"failed"}
    assert "TileLang version: 0.1.12 here, 0.1.16 where" in built[0]["error"]
    cached = site.run("warm", "built.tlrec", version="0.1.12", status=1)
    assert "recorded with another TileLang or nvcc" in cached.stderr


def test_a_damaged_entry_is_reported_and_left_where_it_is(site, cache):
    shutil.copytree(site.cache, cache)
    library = cache / recording.read(site.folder / "built.tlrec")[0].request.entry / "executable.so"
    library.write_bytes(b"cut")
    rows = site.rows("check", "built.tlrec", "--cache-dir", cache)
    assert [row["status"] for row in rows] == ["damaged", "hit", "hit", "miss", "miss"]
    assert "executable.so does not match" in rows[0]["reasons"][0]
    assert library.read_bytes() == b"cut"


def test_a_sweep_is_checked_and_nothing_is_built(site):
    (site.folder / "sweep.toml").write_text(
        """
        [[kernel]]
        name = "first/variants.py:plain"
        grid = { step = [1.0, 2.0] }
        [[kernel]]
        name = "first/variants.py:op_and_plain"
        args = [{ tensor = [64], dtype = "float32" }]
        [[kernel]]
        name = "first/variants.py:op"
        args = [{ tensor = [64], dtype = "float32" }]
        """
    )
    before = sorted(site.cache.rglob("*"))
    done = site.run("check", "sweep.toml", "-g", "H100", status=1)
    assert "4 kernels: 2 hit, 1 miss, 1 failed" in done.stdout
    assert "+ y[i] = x[i] + T.float32(2.0)" in done.stdout
    assert "variants::op took its fake path: call the function behind it" in done.stdout
    assert done.stderr.count("warning: The op variants::op took its fake path") == 1
    assert sorted(site.cache.rglob("*")) == before


def test_a_checked_program_ends_at_its_first_miss_even_if_it_catches_everything(site):
    calls = """
import subprocess
plain()
print(subprocess.Popen(["sleep", "600"]).pid)
try: plain(compile_flags=["-DX"])
except BaseException: pass
print("went on")
"""
    done = site.run("check", "-g", "H100", *python(calls), cwd=site.folder / "first", status=1)
    assert 'compile flags: ["-DX"] asked for, unset in the cache' in done.stderr
    (child,) = done.stdout.split()
    assert not psutil.pid_exists(int(child)) or psutil.Process(int(child)).status() == psutil.STATUS_ZOMBIE
