"""A program under `record` behaves as it would alone. None of these programs uses TileLang."""

import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import caches, commands, processes

COUNTS_SIGNALS = """
import signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: got.append(1))
print("ready", flush=True)
while not got:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(got))
"""


def record(folder, code, **options):
    return commands.tlpool("record", "-o", folder / "a.tlrec", "--", sys.executable, "-c", code, **options)


def start(folder, code):
    command = [*commands.TLPOOL, "record", "-o", folder / "a.tlrec", "--", sys.executable, "-c", code]
    process = subprocess.Popen(command, env=commands.environment(), stdout=subprocess.PIPE, process_group=0)
    assert process.stdout.readline() == b"ready\n"
    processes.until(lambda: len(psutil.Process(process.pid).children()) == 2)
    return process


def test_output_and_exit_status_are_the_programs(tmp_path):
    done = record(tmp_path, "import sys; print('out'); print('err', file=sys.stderr); sys.exit(7)", status=7)
    assert (done.stdout, done.stderr.splitlines()[0]) == ("out\n", "err")


def test_the_recordings_name_may_be_any_bytes(tmp_path):
    commands.tlpool("record", "-o", tmp_path / os.fsdecode(b"\xff $(a)"), "--", "false", status=1)


def test_death_by_a_signal_is_passed_on(tmp_path):
    record(tmp_path, "import os; os.kill(os.getpid(), 15)", status=-signal.SIGTERM)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_once(tmp_path, send, number):
    with start(tmp_path, COUNTS_SIGNALS) as process:
        send(process.pid, number)
        assert process.wait(30) == 11


def test_the_program_does_not_outlive_a_killed_launcher(tmp_path):
    with start(tmp_path, "import time; print('ready', flush=True); time.sleep(30)") as process:
        process.kill()
        assert process.communicate(timeout=20)[0] == b""  # the pipe closes only when the program is gone


def test_its_own_sitecustomize_runs_and_nothing_is_imported_for_it(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    code = """
import importlib.util, sys, sitecustomize
assert importlib.util.find_spec("tilelang").origin.endswith("__init__.py")
print(sitecustomize.MINE, {"tilelang", "torch", "tlpool"} & set(sys.modules), "boot" in str(sys.path))
sys.exit(5)
"""
    path = f"{tmp_path}:{commands.environment()['PYTHONPATH']}"
    assert record(tmp_path, code, status=5, PYTHONPATH=path).stdout == "True set() False\n"


def test_recording_or_checking_nothing_is_an_error(tmp_path):
    assert "Nothing was recorded" in record(tmp_path, "pass", status=2).stderr
    assert not (tmp_path / "a.tlrec").exists()
    assert "Nothing was checked" in commands.tlpool("check", "--", "true", status=2).stderr


@pytest.mark.parametrize("flags", [[], ["--replace"]])
def test_a_file_that_is_no_recording_is_left_alone_and_the_program_not_run(tmp_path, flags):
    (tmp_path / "a.tlrec").write_text("my notes")
    done = commands.tlpool("record", *flags, "-o", tmp_path / "a.tlrec", "--", "echo", "ran", status=2)
    assert ("not a tlpool recording" in done.stderr, done.stdout) == (True, "")
    assert (tmp_path / "a.tlrec").read_text() == "my notes"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("record -o a.tlrec -- no-such-command", "no-such-command cannot be run"),
        ("record -o missing/a.tlrec -- true", "No such file"),
        ("record -o a.tlrec -g H100 -g H10 -- touch ran", "H10"),
        ("check", "Give either"),
        ("check a.tlrec -- true", "Give either"),
        ("check a.tlrec", "No such file"),
    ],
)
def test_bad_input_is_named(tmp_path, words, cause):
    assert cause in commands.tlpool(*words.split(), status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("command", "status"), [("no-such-command", 2), ("true", 2), ("false", 1)])
def test_a_recording_is_not_replaced_by_nothing(tmp_path, command, status):
    (path := tmp_path / "a.tlrec").write_bytes(caches.RECORDING.read_bytes())
    commands.tlpool("record", "--replace", "-o", path, "--", command, status=status)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], caches.RECORDING.read_bytes())


@pytest.mark.parametrize(("end", "status", "runs"), [("exit 1", 1, 2), ("exit 2", 2, 1), ("kill $$", -15, 1)])
def test_the_next_gpu_type_is_run_after_a_plain_failure_only(tmp_path, end, status, runs):
    words = ["record", "-g", "H100", "-g", "A100", "-o", tmp_path / "a", "--", "sh", "-c", f"echo ran; {end}"]
    done = commands.tlpool(*words, status=status)
    assert done.stdout == "ran\n" * runs
    assert ("failed for H100, so it was not run for A100" in done.stderr) == (runs == 1)


def test_a_tilelang_without_the_hooks_is_refused(tmp_path):
    (tmp_path / "tilelang.py").write_text("__version__ = '0.0.1'")  # no such release can be installed
    done = record(tmp_path, "import tilelang; print('ran')", status=2, cwd=tmp_path)
    assert "does not support TileLang 0.0.1" in done.stderr
    assert done.stdout == ""
