"""One recording through a program's life: several GPU types, an edit, and a fresh start."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import caches, commands, stock
from tlpool.core import recording

pytestmark = pytest.mark.slow

APP = """
import signal, tilelang, forms
assert not signal.pthread_sigmask(signal.SIG_BLOCK, ())
@tilelang.jit
def own(n):
    return forms.program(n)
own({size})
forms.eager.compile(n=4)
tilelang.compile(forms.program(9))
"""


@pytest.mark.parametrize("version", commands.tested_releases())
def test_an_edit_is_named_until_its_kernels_are_recorded_again(tmp_path, cache, version):
    def record(size, *flags):
        app.write_text(stock.RARE_GC + APP.format(size=size))
        words = ["record", "-g", "cpu", *flags, "-o", path, "--", sys.executable, "-B", app]
        commands.tlpool(*words, version=version)

    def warnings(path):
        done = commands.tlpool("check", path, "-g", "cpu", "--cache-dir", cache, status=1, version=version)
        return [line for line in done.stderr.splitlines() if "has changed" in line]

    (project := tmp_path / "project").mkdir()
    app, forms, path = project / "app.py", project / "forms.py", project / "a.tlrec"
    shutil.copy(stock.KERNELS / "forms.py", forms)
    record(1)
    noted = [[file.path for file in kernel.source_files] for kernel in recording.read(path)]
    assert noted == [[str(app), str(forms)], [str(forms)], [str(forms)]]
    forms.write_bytes(forms.read_bytes().replace(b"\n", b"\r\n"))
    app.unlink()
    assert not warnings(path)

    forms.write_text(forms.read_text() + "# edited\n")
    (warning,) = warnings(path)
    assert f"{forms} has changed since {path} recorded 3 kernels" in warning
    assert "moved/forms.py has" in warnings(shutil.copytree(project, tmp_path / "moved") / "a.tlrec")[0]
    record(2)  # the first kernel is no longer asked for
    assert ["recorded 1 kernel from it" in warning for warning in warnings(path)] == [True, True]

    path.chmod(0o640)
    record(2, "--replace")
    assert (len(recording.read(path)), warnings(path), path.stat().st_mode & 0o777) == (3, [], 0o640)
    assert list(project.glob("*.tlrec")) == [path]


@pytest.mark.parametrize(("end", "status"), [("exit(1)", 1), ("signal.raise_signal(signal.SIGINT)", -2)])
def test_a_run_that_fails_replaces_nothing_and_keeps_its_own_kernels(tmp_path, end, status):
    (path := tmp_path / "a.tlrec").write_bytes(old := caches.RECORDING.read_bytes())
    (app := tmp_path / "app.py").write_text(stock.RARE_GC + APP.format(size=1) + end)
    words = ["record", "--replace", "-g", "cpu", "-o", path, "--", sys.executable, app]
    said = commands.tlpool(*words, status=status).stderr
    (new,) = tmp_path.glob("a.new-*.tlrec")
    assert (path.read_bytes(), len(recording.read(new)), f"3 kernels in {new}" in said) == (old, 3, True)


BLOCKS = """
import pathlib, pytest, tilelang, tlpool, forms
old = pathlib.Path("a.tlrec").read_bytes()
with pytest.raises(KeyboardInterrupt), tlpool.record("a.tlrec", replace=True):
    tilelang.compile(forms.program(1), target="c")
    raise KeyboardInterrupt
assert pathlib.Path("a.tlrec").read_bytes() == old
with tlpool.record("a.tlrec", replace=True):
    tilelang.compile(forms.program(2), target="c")
"""


def test_a_block_replaces_a_recording_unless_it_raises(tmp_path, cache):
    shutil.copy(caches.RECORDING, path := tmp_path / "a.tlrec")
    env = commands.environment(TILELANG_CACHE_DIR=cache)
    subprocess.run([sys.executable, "-c", stock.RARE_GC + BLOCKS], cwd=tmp_path, env=env, check=True)
    (kept,), (replaced,) = recording.read(*tmp_path.glob("a.new-*")), recording.read(path)
    assert kept.request.key != replaced.request.key


def test_several_gpu_types_are_recorded_built_checked_and_packed(tmp_path, cache):
    def run(*words, **options):
        done = commands.tlpool(*words, cwd=tmp_path, TILELANG_CACHE_DIR=cache, **options)
        return done.stdout + done.stderr

    def on(card):
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "0, GPU-1, {card}, 9.0"')
        (tmp_path / "nvidia-smi").chmod(0o755)
        return {"PATH": f"{tmp_path}:{os.environ['PATH']}"}

    (tmp_path / "app.py").write_text(stock.RARE_GC + APP.format(size=1).partition("forms.eager")[0])
    both = ["-g", "H100", "-g", "B200"]
    recorded = run("record", *both, "-o", "a.tlrec", "--", sys.executable, "app.py")
    assert "1 kernel for H100 in a.tlrec\ntlpool: recorded 1 kernel for B200" in recorded
    assert [kernel.request.arch for kernel in recording.read(tmp_path / "a.tlrec")] == ["sm_90a", "sm_100a"]

    assert "1 built" in run("warm", "a.tlrec", "-g", "H100")
    assert "1 hit, 1 miss" in run("check", "a.tlrec", *both, status=1)
    here = run("check", "a.tlrec", **on("NVIDIA H100 80GB HBM3"))
    assert "1 kernel: 1 hit" in here and "for B200 are not for this machine" in here
    assert "2 miss" in run("check", "a.tlrec", status=1, **on("NVIDIA L4"))
    checked = run("check", *both, "--", sys.executable, "app.py", status=1)
    assert "1 kernel for H100: 1 hit" in checked and "sm_100a" in checked

    assert "1 built, 1 cached" in run("warm", "a.tlrec")
    assert "Packed 2 kernels" in run("cache", "pack", "all.tlpack", "a.tlrec", **on("NVIDIA H100 80GB HBM3"))
    assert "1 entry for" in run("cache", "pack", "one.tlpack", "a.tlrec", "-g", "B200")
