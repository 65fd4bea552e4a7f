"""`tlpool tune`, as a user runs it."""

import csv
import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import processes, stock

SWEEP = f"""
gpus = ["cpu"]
[[kernel]]
name = "{stock.KERNELS}/tunable.py:double"
reference = "{stock.KERNELS}/tunable.py:doubled"
args = [64]
"""
GOOD = "{ tag = 1, work = 100 }, { tag = 2, work = 2000, pass_configs = { tl.disable_vectorize_256 = true } }"
# `python -m tlpool`, and on the way out a check that the caller stayed clean.
COMMAND = """
import atexit, os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
from tlpool.cli import main
atexit.register(lambda: {"torch", "tilelang"} & sys.modules.keys() and os._exit(99))
os.register_at_fork(before=lambda: os._exit(98))
main()
"""


def start(folder, configs, *flags, sweep=SWEEP):
    (folder / "sweep.toml").write_text(f"{sweep}configs = [{configs}]")
    path = os.pathsep.join(filter(None, [str(stock.ROOT), os.environ.get("PYTHONPATH")]))
    return subprocess.Popen(
        [sys.executable, "-c", COMMAND, "tune", "sweep.toml", "--cache-dir", "cache", *flags],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": path, "LAUNCH_LOG": str(folder / "launches")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def launched(folder):
    log = folder / "launches"
    return set(log.read_text().split()) if log.exists() else set()


@pytest.mark.slow
def test_a_killed_sweep_leaves_nothing_and_resumes(tmp_path):
    def saved_keys():
        files = tmp_path.glob("cache/tlpool/trials-*/*")
        return {key for file in files for key in json.loads(file.read_text())["results"]}

    # Both signals come in the middle of a kernel that hangs. The first config is ready before it.
    hanging = f'{GOOD}, {{ tag = 3, vice = "hang" }}', "-j", "1"
    with start(tmp_path, *hanging) as killed:
        processes.until(lambda: saved_keys() and "3" in launched(tmp_path), 300)
        killed.kill()
    processes.assert_none_left()
    saved = saved_keys()

    reports = [f"--report=out.{ending}" for ending in ("json", "csv", "html")]
    resumed = start(tmp_path, f'{GOOD}, {{ vice = "wrong" }}', *reports)
    printed, progress = resumed.communicate(timeout=600)
    assert resumed.returncode == 0, progress
    assert "winner" in printed and "tag=1, work=100" in printed and "wrong: Output 0 differs" in printed
    assert printed.endswith(" s: 1 tuned\n")
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["config"] == {"tag": 1, "work": 100} and result["latency_ms"] > 0
    assert [trial["status"] for trial in result["trials"]] == ["ok", "ok", "wrong"]
    assert {trial["key"] for trial in result["trials"] if trial["resumed"]} == saved
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines(keepends=True)))
    assert [row["winner"] for row in rows] == ["True", "False", "False"]
    assert (tmp_path / "out.html").read_text().count("<circle") == 2

    (tmp_path / "launches").unlink()
    interrupted = start(tmp_path, *hanging)
    processes.until(lambda: "3" in launched(tmp_path), 300)
    interrupted.send_signal(signal.SIGINT)
    printed, _ = interrupted.communicate(timeout=60)
    assert interrupted.returncode == 130 and launched(tmp_path) == {"3"}
    assert "best so far" in printed


@pytest.mark.slow
def test_the_report_is_written_though_nobody_reads_the_output(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    with start(tmp_path, "{ work = 100 }, { nonsense = 1 }", "--report", "out.json") as process:
        process.stdout.close()
        process.stderr.read()
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["config"] == {"work": 100}
    (saved,) = tmp_path.glob("cache/tlpool/failures-v1/*")
    assert result["trials"][0]["repro"] is None and result["trials"][1]["repro"].endswith(f"repro {saved}")


@pytest.mark.parametrize(
    ("change", "configs", "flags", "words"),
    [
        ("", "", [], "`configs` is empty"),
        ("", "{ pass_configs = 3 }", [], "pass_configs must be a table"),
        ("grid = { tag = [1] }\n", GOOD, [], "'tag' is in `configs`, and also"),
        ("rtol = -1\n", GOOD, [], "rtol must be"),
        ('inputs = "nowhere.py:f"\n', GOOD, [], "nowhere.py does not exist"),
        ('inputs = "ones"\n', GOOD, [], "inputs must be a function"),
        ("", GOOD, ["--budget", "0"], "budget must be a positive"),
        ("", GOOD, ["--trial-timeout", "nan"], "trial timeout must be a positive"),
        ("", GOOD, ["-g", "sm_52"], "needs such a card"),
        ("", GOOD, ["-g", "MI300X"], "not on MI300X"),
    ],
)
def test_bad_input_is_refused_with_the_cause(tmp_path, change, configs, flags, words):
    process = start(tmp_path, configs, *flags, sweep=SWEEP + change)
    _, complaint = process.communicate(timeout=120)
    assert process.returncode == 2 and words in complaint and "Traceback" not in complaint
