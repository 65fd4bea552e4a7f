"""`pytest --tlpool`. With no GPU the real tests can load their kernels, and not launch them."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support import commands, stock

pytestmark = pytest.mark.slow
SUITE = """
import logging, os, pathlib, pytest, torch
from kernels import plus_one

IS_REHEARSAL = "simulated_gpu.functions" in str(torch.overrides._get_current_function_mode_stack())

@pytest.mark.parametrize("n", [1, 2, 3])
def test_kernel(n, tmp_path):
    with open("runs", "a") as file:
        print("rehearsal" if IS_REHEARSAL else "real", file=file)
    logging.warning("rehearsal " * 99 if IS_REHEARSAL else "real")
    (tmp_path / "result").write_text(plus_one(n).get_kernel_source())
    assert "__global__" in (tmp_path / "result").read_text()

def test_wrong():
    assert plus_one(1).get_kernel_source() == ""
"""


def run(folder, *words, status=1, version=commands.NEWEST):
    shutil.copy(stock.ROOT / "tests" / "programs" / "rehearsed" / "kernels.py", folder)
    (folder / "test_it.py").write_text(SUITE)
    env = commands.environment(version, TILELANG_CACHE_DIR=folder / "cache")
    env.pop("PYTEST_XDIST_WORKER", None)
    command = [sys.executable, "-m", "pytest", *words]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(("version", "processes"), list(zip(commands.tested_releases(), "02", strict=False)))
def test_the_rehearsal_runs_first_and_the_verdicts_are_the_real_runs(server, tmp_path, version, processes):
    flags = ("--tlpool", "--tlpool-gpu=H100", "-n", processes, "--basetemp=tmp", "--junitxml=verdicts.xml")
    said = run(tmp_path, *flags, "--log-file=log", version=version)
    assert "1 failed, 3 passed" in said and "tlpool: rehearsed 4 of 4 tests to the end" in said
    assert re.search(r"tlpool: .*3 built ahead.* 0 fallbacks|tlpool: .*0 fallbacks.*3 built ahead", said)
    assert (tmp_path / "runs").read_text().split() == ["rehearsal"] * 3 + ["real"] * 3
    assert "rehearsal" not in (tmp_path / "log").read_text()
    assert "test_wrong" in (tmp_path / ".pytest_cache" / "v" / "cache" / "lastfailed").read_text()
    assert all("__global__" in file.read_text() for file in tmp_path.glob("tmp/**/result"))


def test_with_no_rehearsal_each_test_runs_once(server, tmp_path):
    said = run(tmp_path, "--tlpool", "--tlpool-gpu=H100", "--tlpool-no-rehearsal", "-k", "kernel", status=0)
    assert "3 built" in said and (tmp_path / "runs").read_text().split() == ["real"] * 3


def test_a_bad_option_is_a_usage_error(server, tmp_path):
    assert "Did you mean 'H100'" in run(tmp_path, "--tlpool", "--tlpool-gpu=H10O", status=4)


def test_without_the_flag_the_plugin_imports_nothing(server, tmp_path):
    code = "import sys\ndef test(): assert not {'msgspec', 'torch', 'tlpool.server'} & set(sys.modules)"
    (tmp_path / "test_light.py").write_text(code)
    assert "tlpool-" in run(tmp_path, "test_light.py", status=0)
