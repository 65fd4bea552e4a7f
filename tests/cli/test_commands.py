import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support import processes, stock

LAZY = f'[[kernel]]\nname = "{stock.KERNELS}/forms.py:lazy"\n'
GOOD = LAZY + "grid = { n = [1, 2] }\n"


def start(folder, *args, env=None):
    settings = {**os.environ, "TILELANG_CACHE_DIR": str(folder / "cache"), **(env or {})}
    command = [sys.executable, "-m", "tlpool", *args]
    return subprocess.Popen(
        command, cwd=folder, env=settings, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def run(folder, *args, env=None):
    process = start(folder, *args, env=env)
    output = process.communicate()[0]
    return process.returncode, output


@pytest.mark.parametrize(
    ("sweep", "flags", "env", "words"),
    [
        (None, ["-g", "H100"], {}, "No such file"),
        ("gpus = [", [], {}, "not valid TOML"),
        (GOOD, ["-g", "H1000"], {}, "Did you mean 'H100'?"),
        (GOOD.replace("forms.py", "form.py"), ["-g", "H100"], {}, "Did you mean 'forms.py'?"),
        (GOOD, ["-g", "H100"], {"CUDA_HOME": "/nowhere"}, "needs nvcc"),
        (GOOD, ["-g", "H100", "--cache-dir", "s.toml/cache"], {}, "cannot be written"),
        (GOOD, ["-g", "H100", "--timeout", "0"], {}, "positive"),
        (GOOD, ["-g", "H100", "--report", "r.txt"], {}, ".json"),
        (GOOD, ["-g", "H100", "--replicate"], {}, "need a cluster"),
        (GOOD, ["-g", "H100"], {"TILELANG_DISABLE_CACHE": "1"}, "TILELANG_DISABLE_CACHE"),
        (
            LAZY + "[kernel.grid]\n" + "".join(f"a{n} = [1, 2]\n" for n in range(19)),
            ["-g", "L4", "-g", "H20"],
            {},
            "limit",
        ),
    ],
    ids=range(11),
)
def test_bad_input_exits_2_with_the_cause(tmp_path, sweep, flags, env, words):
    if sweep:
        (tmp_path / "s.toml").write_text(sweep)
    status, output = run(tmp_path, "warm", "s.toml", *flags, env=env)
    assert (status, "Traceback" in output) == (2, False)
    assert words in output


def test_gpus_lists_the_profiles(tmp_path):
    status, output = run(tmp_path, "gpus")
    assert status == 0
    assert {"H100", "MI300X", "cpu"} <= {line.split()[0] for line in output.splitlines()}


@pytest.mark.slow
def test_failures_are_grouped_and_reported_and_a_damaged_entry_is_rebuilt(tmp_path):
    folder = tmp_path / 'it\'s a "café"'
    folder.mkdir()
    bad = LAZY + 'grid = { n = [1, 2] }\nkwargs = { "<img src=x>\\u001b[31m" = 1 }\n'
    (folder / "s.toml").write_text('gpus = ["h100"]\n' + GOOD + bad)
    status, output = run(folder, "warm", "s.toml", "--report", "r.json", "--report", "r.html")
    assert status == 1
    assert output.count("failed: TypeError") == 1
    assert "2 built, 2 failed" in output
    assert "\x1b" not in output
    page = (folder / "r.html").read_text()
    assert ("<img" in page, "&lt;img" in page, "<rect" in page) == (False, True, True)
    report = json.loads((folder / "r.json").read_text())
    assert report["version"] == 1
    assert report["counts"] == {
        "built": 2,
        "cached": 0,
        "failed": 2,
        "timeout": 0,
        "crashed": 0,
        "cancelled": 0,
    }
    first = report["results"][0]
    assert first.keys() >= {"job", "gpu", "status", "node", "error", "seconds", "artifacts"}

    os.truncate(f"{first['artifacts'][0]['path']}/executable.so", 100)
    (folder / "s.toml").write_text('gpus = ["A100"]\n' + GOOD)
    status, output = run(folder, "warm", "s.toml", "-g", "H100")
    assert (status, "1 built, 1 cached" in output) == (0, True)
    stock.assert_hits(folder / "cache", "import forms; forms.lazy(1), forms.lazy(2)")


@pytest.mark.slow
def test_ctrl_c_keeps_finished_work(tmp_path):
    hang = f'[[kernel]]\nname = "{stock.KERNELS}/hostile.py:hangs_in_c"\nargs = ["{tmp_path}/on"]\n'
    (tmp_path / "s.toml").write_text(LAZY + "args = [1]\n" + hang)
    caller = start(tmp_path, "warm", "s.toml", "-g", "cpu", "-j", "2", "--report", "r.json")
    assert "built" in caller.stdout.readline()
    processes.until((tmp_path / "on").exists)
    caller.send_signal(signal.SIGINT)
    output = caller.communicate()[0]
    assert (caller.returncode, "Traceback" in output) == (130, False)
    assert [result["status"] for result in json.loads((tmp_path / "r.json").read_text())["results"]] == [
        "built",
        "cancelled",
    ]
    assert len(list(tmp_path.glob("cache/*/*/kernels/*"))) == 1
