"""`tlpool warm -- COMMAND`, on programs that were written for a GPU."""

import json
import re
import shutil
import signal
import subprocess
import sys
import types

import psutil
import pytest

from bench.faults.layers import is_gone
from tests.support import commands, loopback, processes, stock
from tests.support.commands import tlpool
from tlpool.process import capacity

pytestmark = pytest.mark.slow
PYTEST = (sys.executable, "-m", "pytest", "suite.py")


def copy_of_the_library(folder):
    return shutil.copytree(stock.ROOT / "tests" / "programs" / "rehearsed", folder / "a library")


def line_of(text):
    lines = (stock.ROOT / "tests" / "programs" / "rehearsed" / "suite.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.fixture(scope="module", params=commands.tested_releases())
def suite(request, tmp_path_factory):
    base = tmp_path_factory.mktemp("rehearsal")
    folder, cache = copy_of_the_library(base), base / "cache"
    flags = ("-g", "H100", "--cache-dir", cache, "--report", base / "report.json", "--workers", 2)
    words = (*PYTEST, "optional.py", "-x", "--junitxml=verdicts.xml")
    settings = {"cwd": folder, "version": request.param, "PYTHONDONTWRITEBYTECODE": ""}
    done = tlpool("warm", *flags, "--", *words, status=3, **settings)
    report = json.loads((base / "report.json").read_text())
    return types.SimpleNamespace(**locals(), version=request.param, coverage=report["rehearsals"][0])


def test_stock_tilelang_hits_the_kernels_after_each_comparison(suite):
    calls = "[plus_one(n) for n in (1, 2, 3, 4, 6, 7)], count_into(2), tuned.jit_impl(5, threads=64)"
    code = f"import sys; sys.path.insert(0, {str(suite.folder)!r})\nfrom kernels import *\n{calls}"
    stock.assert_hits(
        suite.cache, code, env=commands.environment(suite.version, TILELANG_CACHE_DIR=suite.cache)
    )
    assert suite.report["counts"]["built"] == len(suite.report["results"]) == 9


def test_the_summary_groups_early_stops_by_cause_file_and_line(suite):
    assert "Under a simulated H100, 12 of 16 tests ran to the end." in suite.done.stdout
    broken = f"  suite.py:{line_of('its own mistake')}: AssertionError: its own mistake\n"
    assert f"{broken}    suite.py::test_broken[1]\n    suite.py::test_broken[2]\n" in suite.done.stdout
    assert f"suite.py:{line_of('def test_crashes')}: The test's process died of signal 9" in suite.done.stdout
    assert f"suite.py:{line_of('1 / 0')}: ZeroDivisionError" in suite.done.stdout
    reasons = ["needs eight cards", "all of optional.py: needs a package", "xfail: NotImplementedError"]
    assert suite.coverage["skipped"] == dict.fromkeys(reasons, 1)
    assert "XPASS" not in suite.done.stdout


def test_it_says_where_values_were_invented(suite):
    invented = {(each["line"], each["what"]) for each in suite.coverage["invented"]}
    assert invented >= {
        (line_of("while x.item()"), "a tensor's contents"),
        (line_of("math.isclose"), "an assertion, which failed and was passed over"),
        (line_of("tuned(5)"), "the autotuner's winner"),
        (line_of("do_bench"), "a timing"),
        (line_of("torch.empty(1,"), "a tensor's contents"),
        (line_of("randn(1 << 27)"), "the CPU's random numbers from here until the next seed"),
    }
    assert line_of("sizes.sum()") not in dict(invented)


def test_it_leaves_no_verdict_winner_or_rewritten_bytecode(suite):
    left = {file.name.partition(".")[0] for file in suite.folder.rglob("*") if file.is_file()}
    assert not left & {"lastfailed", "nodeids", "verdicts"}
    assert not [file for file in suite.folder.rglob("*.pyc") if b"__tlpool" in file.read_bytes()]
    assert not list(suite.cache.rglob("best_config.json"))


def test_tests_run_in_several_processes(tmp_path):
    code = (
        "import os, pytest\n@pytest.mark.parametrize('n', range(2))\ndef test(n): print('pid', os.getpid())"
    )
    (tmp_path / "two.py").write_text(code)
    words = ("record", "-g", "H100", "-o", "none.tlrec", "--", *PYTEST[:-1], "two.py", "-rP")
    lines = tlpool(*words, cwd=tmp_path, status=2).stdout.splitlines()
    assert len({line for line in lines if line.startswith("pid")}) == min(2, capacity.default_cores())


SCRIPT = """
import multiprocessing, sys, tilelang, torch
from kernels import plus_one, run

def rank(size):
    x, y = run(n := size.item())
    assert y.sum().item() / x.sum().item() in (3, 4)
    plus_one(n + 1)
    if n == 20:
        raise ValueError("no such rank")

if __name__ == "__main__":
    ranks = [multiprocessing.get_context(way).Process(target=rank, args=[torch.tensor(n).cuda()])
             for way, n in RANKS]
    [each.start() for each in ranks], [each.join() for each in ranks]
    x, y = run(torch.cuda.get_device_capability()[0])
    assert list(y.cpu().numpy()) == list(x.cpu().numpy() + 1)
    print(__file__, sys.argv[1:], torch.version.cuda.split(".")[0].isdigit())
"""


def script(tmp_path, ranks=(), end=""):
    folder = copy_of_the_library(tmp_path)
    (folder / "main.py").write_text(f"RANKS = {list(ranks)}{SCRIPT}    {end}\n")
    return {"cwd": folder, "TILELANG_CACHE_DIR": tmp_path / "cache"}


def test_a_script_is_rehearsed_for_each_gpu_type_and_then_checked(tmp_path):
    settings, command = script(tmp_path), ("--", sys.executable, "main.py", "-g")
    done = tlpool("warm", "-g", "H100", "-g", "A100", *command, **settings)
    assert done.stdout.count(f"{settings['cwd']}/main.py ['-g'] True") == 2
    assert "Under a simulated A100, 1 of 1 process ran to the end." in done.stdout
    assert "built kernels.py:main(float32[8], float32[8])" in done.stderr and "2 built" in done.stdout
    checked = tlpool(
        "check", "-g", "A100", "--", sys.executable, "-c", "import kernels; kernels.run(8)", **settings
    )
    assert "1 kernel: 1 hit" in checked.stderr


def test_each_process_is_counted_and_what_will_compile_anyway_is_named(tmp_path):
    end = "tilelang.JITKernel(plus_one.get_tir(30), out_idx=[1])(x); tilelang.disable_cache(); "
    end += "run(31); sys.exit(7)"
    settings = script(tmp_path, [("spawn", 10), ("fork", 20)], end)
    said = tlpool("warm", "-g", "H100", "--", sys.executable, "main.py", status=3, **settings).stdout
    assert "1 of 3 processes ran to the end." in said and "5 built" in said
    assert "main.py:10: ValueError: no such rank" in said and "main.py:19: sys.exit(7)" in said
    assert "since it bypasses TileLang's cache" in said and "since TileLang's cache is turned off" in said


def test_a_kernel_that_fails_to_build_decides_the_status(tmp_path):
    settings = script(tmp_path, end="tilelang.compile(plus_one.get_tir(40), compile_flags=['--bad']); 1 / 0")
    said = tlpool("warm", "-g", "H100", "--", sys.executable, "main.py", status=1, **settings).stdout
    assert "ZeroDivisionError" in said and "1 built, 1 failed" in said


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--", "true"], 2, "the program asked TileLang for no kernel"),
        (["--", "false"], 2, "The command exited with status 1."),
        (["--", sys.executable, "absent.py"], 2, "the program failed before it asked for a kernel"),
        (["app.py"], 2, "give `-- python app.py`"),
        (["--", "absent.py"], 2, "Write `-- python absent.py`"),
        (["sh"], 2, "Put `--` before it, after any flags: -- sh"),
        (["--", "absent.toml"], 2, "absent.toml"),
    ],
)
def test_a_command_that_gives_nothing_says_why(tmp_path, words, status, message):
    done = tlpool("warm", "-g", "H100", "--cache-dir", tmp_path, *words, status=status)
    assert message in done.stdout + done.stderr


def test_with_an_address_the_cluster_builds(tmp_path):
    settings, report = script(tmp_path), tmp_path / "report.json"
    with loopback.cluster() as cluster:
        cluster.add()
        flags = ("-g", "H100", "--address", cluster.address, "--report", report)
        tlpool("warm", *flags, "--", sys.executable, "main.py", **settings)
    (result,) = json.loads(report.read_text())["results"]
    assert result["status"] == "built" and re.fullmatch("[0-9a-f]{56}", result["node"])  # Ray's id for it


def test_sigterm_ends_the_program_too(tmp_path):
    code = "import os, time; print(os.getpid(), flush=True); time.sleep(60)"
    words = ["warm", "-g", "H100", "--cache-dir", tmp_path, "--", sys.executable, "-c", code]
    with subprocess.Popen(
        [*commands.TLPOOL, *words], stdout=subprocess.PIPE, env=commands.environment()
    ) as warm:
        program = int(warm.stdout.readline())
        warm.send_signal(signal.SIGTERM)
        assert warm.wait() == 130
    assert not psutil.pid_exists(program)


@pytest.mark.parametrize("victim", ["program", "caller"])
def test_a_kill_leaves_no_child_of_the_program_and_no_file(tmp_path, victim):
    (scratch := tmp_path / "scratch").mkdir()
    program = ["sh", "-c", "sleep 600 > /dev/null & echo $$ $!; wait"]
    words = ["warm", "-g", "H100", "--cache-dir", tmp_path / "cache", "--", *program]
    env = commands.environment(TMPDIR=scratch)
    with subprocess.Popen([*commands.TLPOOL, *words], stdout=subprocess.PIPE, env=env) as warm:
        shell, child = (psutil.Process(int(pid)) for pid in warm.stdout.readline().split())
        (shell if victim == "program" else warm).kill()
    processes.until(lambda: is_gone(child) and not any(scratch.glob("**/tlpool-session-*")))
