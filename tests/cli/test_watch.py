"""`tlpool warm --watch` and `-k`."""

import re
import signal
import subprocess

import pytest

from tests.support import commands
from tlpool import SetupError
from tlpool.sources import job_groups

KERNEL = """
import tilelang, tilelang.language as T
from sizes import EACH

@tilelang.jit
def reverse(n):
    @T.prim_func
    def main(x: T.Tensor((n, EACH), "float32")):
        with T.Kernel(n, threads=1) as row:
            held = T.alloc_local((EACH,), "float32")
            for i in T.unroll(EACH):
                held[i] = x[row, i]
            for i in T.unroll(EACH):
                x[row, i] = held[EACH - 1 - i] * held[(i * 7) % EACH]
    return main
"""


@pytest.mark.parametrize(
    ("patterns", "count"), [(["N=1)"], 1), (["n=1"], 2), (["k.py*n=2", "n=10"], 2), (["[a]"], 3)]
)
def test_k_picks_jobs_by_name(tmp_path, patterns, count):
    (tmp_path / "k.py").touch()
    table = '[[kernel]]\nname = "k.py:f"\nargs = ["[a]"]\ngrid = { n = [1, 2, 10] }'
    (tmp_path / "s.toml").write_text(table)
    groups = job_groups.read([tmp_path / "s.toml"], ["cpu"])
    assert len(job_groups.matching(groups, patterns)[0].jobs) == count
    with pytest.raises(SetupError, match=r"matches -k 'n=\?'. The first is named k.py:f\('\[a\]', n=1\)"):
        job_groups.matching(groups, ["n=?"])


def test_neither_applies_to_a_command():
    assert "apply to sources" in commands.tlpool("warm", "--watch", "--", "true", status=2).stderr


@pytest.mark.slow
def test_each_save_is_built_and_an_error_ends_only_its_round(tmp_path, cache):
    sweep = '[[kernel]]\nname = "k.py:reverse"\ngrid = { n = [1, 2] }'
    for name, text in {"k.py": KERNEL, "sizes.py": "EACH = 2", "s.toml": sweep}.items():
        (tmp_path / name).write_text(text)
    command = [*commands.TLPOOL, "warm", "s.toml", "-g", "H100", "--cache-dir", cache, "--watch", "-k", "n=2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, env=commands.environment(), text=True, **pipes) as watch:

        def after(name=None, text=""):
            if name:
                (tmp_path / name).write_text(text)
            shown = ""
            while "Waiting for a change" not in (line := watch.stdout.readline()):
                assert line, shown
                shown += line
            return shown

        try:
            first = re.search(r"reverse\(n=2\) for H100: registers (\d+), spilled bytes 0.*\n1 job", after())[
                1
            ]
            assert "SyntaxError" in after("sizes.py", "EACH = ")
            assert "error: s.toml" in after("s.toml", "[[kernel")
            assert "SyntaxError" in after("s.toml", sweep)
            last = after("sizes.py", "EACH = 64")
            assert "Changed: sizes.py" in last and f"registers {first} -> " in last and "1 built" in last
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 130
    assert len(list(cache.glob("*/*/kernels/*"))) == 2
