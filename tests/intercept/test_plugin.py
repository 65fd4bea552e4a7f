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
        print("rehearsal" if IS_REHEARSAL else "real", n, file=file)
    logging.warning("rehearsal " * 99 if IS_REHEARSAL else "real")
    (tmp_path / "result").write_text(plus_one(n).get_kernel_source())
    assert "__global__" in (tmp_path / "result").read_text()

def test_wrong():
    assert plus_one(1).get_kernel_source() == ""
"""


def run(folder, *words, status=1, version=commands.NEWEST, suite=SUITE):
    shutil.copy(stock.ROOT / "tests" / "programs" / "rehearsed" / "kernels.py", folder)
    (folder / "test_it.py").write_text(suite)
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
    assert " 0 fallbacks" in said and sum(map(int, re.findall(r"(\d+) built", said))) == 3
    assert processes != "0" or "3 built ahead" in said  # else a real test may be the first to ask
    runs = (tmp_path / "runs").read_text().splitlines()
    assert len(runs) == 6 and all(runs.index(f"rehearsal {n}") < runs.index(f"real {n}") for n in "123")
    assert processes != "0" or runs == sorted(runs, key=lambda run: run.startswith("real"))
    assert "rehearsal" not in (tmp_path / "log").read_text()
    assert "test_wrong" in (tmp_path / ".pytest_cache" / "v" / "cache" / "lastfailed").read_text()
    assert all("__global__" in file.read_text() for file in tmp_path.glob("tmp/**/result"))


OVERLAPPING = """
import os, pathlib, time

IS_REAL = "PYTEST_XDIST_WORKER" in os.environ

def test_quick():
    pathlib.Path("real" if IS_REAL else "rehearsed").touch()
    assert os.path.exists("rehearsed")

def test_slow():
    if not IS_REAL:
        deadline = time.monotonic() + 8  # short of the plugin's patience
        while not os.path.exists("real") and time.monotonic() < deadline:
            time.sleep(0.05)
        overlapped = os.path.exists("real")
        time.sleep(0.5)
        pathlib.Path("overlapped").write_text(str(overlapped))
    assert os.path.exists("overlapped")
"""


@pytest.mark.parametrize(("flags", "overlaps"), [(["-n2"], True), (["-n2", "--dist=loadfile"], False)])
def test_a_test_waits_only_for_its_own_rehearsal_if_any_may_run_together(server, tmp_path, flags, overlaps):
    run(tmp_path, "--tlpool", "--tlpool-gpu=H100", *flags, status=0, suite=OVERLAPPING)
    assert (tmp_path / "overlapped").read_text() == str(overlaps)


def test_a_rehearsal_may_clean_up_though_the_real_tests_end_first(server, tmp_path):
    (tmp_path / "conftest.py").write_text(
        "import pathlib, time\n"
        "def pytest_unconfigure(config):\n"
        "    if config.pluginmanager.has_plugin('tlpool.intercept.testing.simulated'):\n"
        "        time.sleep(4)\n"
        "        pathlib.Path('cleaned').touch()\n"
    )
    said = run(tmp_path, "--tlpool", "--tlpool-gpu=H100", "-n2", status=0, suite="def test(): pass")
    assert "rehearsed 1 of 1 test to the end" in said and (tmp_path / "cleaned").exists()


def test_with_no_rehearsal_each_test_runs_once(server, tmp_path):
    said = run(tmp_path, "--tlpool", "--tlpool-gpu=H100", "--tlpool-no-rehearsal", "-k", "kernel", status=0)
    assert "3 built" in said and (tmp_path / "runs").read_text().split()[::2] == ["real"] * 3


def test_a_bad_option_is_a_usage_error(server, tmp_path):
    assert "Did you mean 'H100'" in run(tmp_path, "--tlpool", "--tlpool-gpu=H10O", status=4)


def test_without_the_flag_the_plugin_imports_nothing(server, tmp_path):
    code = "import sys\ndef test(): assert not {'msgspec', 'torch', 'tlpool.server'} & set(sys.modules)"
    (tmp_path / "test_light.py").write_text(code)
    assert "tlpool-" in run(tmp_path, "test_light.py", status=0)
