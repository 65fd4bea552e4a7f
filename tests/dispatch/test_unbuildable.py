"""An `@autotune` config that cannot compile must not keep `check` failing, and no other miss is excused."""

import shutil

import pytest

from tests.support import commands, stock
from tlpool.core import recording

pytestmark = pytest.mark.slow

PROGRAM = """
import tilelang, tilelang.language as T

@tilelang.autotune(configs=[{"call": "fabsf"}, {"call": "no_such_function"}, {"call": "sqrtf"}])
@tilelang.jit
def apply(call="fabsf"):
    @T.prim_func
    def main(x: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            x[0] = T.call_extern("float32", call, x[0])
    return main

if __name__ == "__main__":
    apply()
"""


def test_it_is_excused_once_warm_has_tried_it_also_after_the_cache_has_moved(tmp_path, monkeypatch):
    def run(*words, cache="built", status=0):
        return commands.tlpool(
            *words, cwd=tmp_path, status=status, TILELANG_CACHE_DIR=tmp_path / cache
        ).stdout

    (tmp_path / "a:b").mkdir()  # not a list of caches, to a check of a sweep
    monkeypatch.setenv("TMPDIR", str(tmp_path / "a:b"))
    (tmp_path / "app.py").write_text(stock.RARE_GC + PROGRAM)
    (tmp_path / "app.toml").write_text('gpus = ["cpu"]\n[[kernel]]\nname = "app.py:apply"')
    run("record", "-g", "cpu", "-o", "app.tlrec", "--", commands.TLPOOL[0], "app.py")
    assert "3 kernels: 3 miss" in run("check", "app.tlrec", status=1)
    assert "2 built, 1 failed" in run("warm", "app.tlrec")
    run("cache", "pack", "app.tlpack", "app.tlrec")
    run("cache", "unpack", "app.tlpack", cache="moved")
    printed = run("check", "app.tlrec", "app.toml", cache="moved")
    assert ("6 kernels: 4 hit, 2 unbuildable" in printed, printed.count("no_such_function") >= 2) == (
        True,
        True,
    )

    shutil.rmtree(tmp_path / "moved" / recording.read(tmp_path / "app.tlrec")[2].request.entry)
    assert "1 hit, 1 miss, 1 unbuildable" in run("check", "app.tlrec", cache="moved", status=1)
    assert not (tmp_path / "a").exists()


def test_calls_in_forks_of_one_process_are_told_apart(tmp_path):
    """Or a config that was built for one would excuse a kernel of the other that no config builds."""
    program = "import os, forms\nif child := os.fork(): os.waitpid(child, 0)\nforms.tuned(2 if child else 1)"
    command = commands.TLPOOL[0], "-c", stock.RARE_GC + program
    commands.tlpool("record", "-g", "cpu", "-o", tmp_path / "a.tlrec", "--", *command, cwd=tmp_path)
    calls = {(each.request.params[0].shape, each.tuner) for each in recording.read(tmp_path / "a.tlrec")}
    (_, one), (_, other) = calls
    assert one and other and one != other
