"""A sweep that goes wrong: its log, its reports, and the commands that repeat its failures."""

import json
import re
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from tests.support import caches, commands
from tlpool.adapter.releases import known

pytestmark = pytest.mark.slow

KERNELS = """
import ctypes, os, tilelang, tilelang.language as T

def calls(name):
    @T.prim_func
    def main(x: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            x[0] = T.call_extern("float32", name, x[1])
    return main

def two():
    if not os.environ.get("KEY_LAYOUT"):
        return mended()
    tilelang.compile(calls("sqrtf"))
    tilelang.compile(calls("no_such_function"))

def mended():
    @T.prim_func
    def main(x: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            x[0] = 1.0
    return tilelang.compile(main, target="c")

def crashes():
    if os.environ.get("MENDED"):
        return mended()
    if os.environ.get("HANG"):
        print("hanging", flush=True)
        while True:
            ctypes.PyDLL(None).sleep(600)  # holds the GIL
    ctypes.string_at(0)
"""


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my project")
    (folder / "bad.py").write_text(KERNELS)
    (folder / "s.toml").write_text('[[kernel]]\nname = "bad.py:two"\n[[kernel]]\nname = "bad.py:crashes"')
    (folder / "pyproject.toml").write_text('[tool.tlpool]\ngpus = "H100"\nremote = "remote"')
    words = ["warm", "s.toml", "-v", "--cache-dir", "cache", "--report", "r.xml", "--report", "r.json"]
    done = commands.tlpool(*words, status=1, cwd=folder, KEY_LAYOUT="rows")
    results = json.loads((folder / "r.json").read_text())["results"]
    return folder, done, [result["repro"] for result in results]


def shell(command, **settings):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(f"exec {command}", shell=True, env=commands.environment(**settings), **streams)


def test_the_summary_and_the_reports_give_the_same_commands(swept):
    folder, done, repros = swept
    failures = ElementTree.parse(folder / "r.xml").iter("failure")
    assert [failure.text.splitlines()[-1].strip() for failure in failures] == repros
    assert sorted(re.findall(r"in the foreground:\n +(.*)", done.stdout)) == sorted(repros)


def test_the_log_tells_each_step(swept):
    folder, done, _ = swept
    for step in (
        f"setting gpus: H100, from {re.escape(str(folder))}",
        "toolchain: TileLang .* nvcc ",
        "worker local-1 on .* joins",
        r"two\(\) for H100: asks for main\(float32\[32\]\) \w{12}: miss",
        r"miss \w{12} in the remote",
        r"\w{12} begins phase lower",
        "runs .*nvcc .*-arch=sm_90a",
        "uploaded .* to the remote",
        r"crashes\(\) for H100: ends as crashed .* Segmentation fault",
    ):
        assert re.search(step, done.stderr), step


def test_only_the_kernel_that_nvcc_refused_is_repeated_and_its_source_kept(swept, tmp_path):
    with shell(f"{swept[2][0]} -o {tmp_path}", KEY_LAYOUT="rows") as repro:
        printed = repro.stdout.read()
    assert repro.returncode == 1 and "Traceback" in printed, printed
    assert 'identifier "no_such_function" is undefined' in printed
    (kept,) = tmp_path.iterdir()
    assert f"its sources in {kept}" in printed and f"{kept}/device_kernel.cu" in printed
    assert all("no_such_function" in (kept / name).read_text() for name in ("device_kernel.cu", "tir.txt"))


def test_ctrl_c_shows_where_native_code_hangs(swept):
    with shell(swept[2][1], HANG=1) as repro:
        assert "hanging\n" in iter(repro.stdout.readline, "")
        repro.send_signal(signal.SIGINT)
        printed = repro.stdout.read()
    assert repro.returncode == -signal.SIGINT and re.search(r'bad.py", line \d+ in crashes', printed)


def test_it_says_so_if_stock_tilelang_builds_the_job(swept, tmp_path):
    with shell(swept[2][1], MENDED=1, TMPDIR=tmp_path) as repro:
        printed = repro.stdout.read()
    (kept,) = tmp_path.glob("tlpool-*")
    assert repro.returncode == 0 and f"built 1 kernel, whose sources are in {kept}." in printed, printed
    assert any(kept.glob("*/host_kernel.*")) and "the fault was tlpool's" in printed


def test_another_kernel_is_not_taken_for_the_one_that_failed(swept, tmp_path):
    with shell(swept[2][0], TMPDIR=tmp_path) as repro:
        printed = " ".join(repro.stdout.read().split())
    assert "since they may hold credentials: KEY_LAYOUT." in printed, printed
    assert "no longer asks for the kernel that failed" in printed and "tlpool's" not in printed


def test_the_sample_is_repeated_on_the_oldest_release(tmp_path):
    (file := tmp_path / "v1.tlfail").write_bytes((caches.SAMPLES / "v1.tlfail").read_bytes())
    file.chmod(0o600)
    done = commands.tlpool("repro", file, status=1, version=known.RELEASES[0])
    assert "failed with TileLang 0.1.16, and this is TileLang 0.1.12" in done.stderr
    assert 'raise ValueError("no such tile")' in done.stderr and "It made no source." in done.stderr
