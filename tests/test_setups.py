"""Ordinary set-ups: fresh processes, other folders, other machines."""

import os
import subprocess
import sys
import textwrap

import msgspec
import pytest

from bench.faults import disks
from tests.support import caches, commands, stock
from tlpool.adapter import toolchain
from tlpool.cache import notes
from tlpool.cache.store import Cache
from tlpool.commands import this_machine
from tlpool.core import gpus, recording
from tlpool.dispatch import unbuildable

FORMS = stock.KERNELS / "forms.py"
TABLE = 'gpus = ["{}"]\n[[kernel]]\nname = "{}"\nargs = [{}]'
RECORDED = recording.read(caches.RECORDING)


@pytest.mark.slow
def test_each_entry_point_works_as_the_first_thing_that_a_process_does(tmp_path):
    (tmp_path / "k.py").write_text(
        "import tlpool\n@tlpool.jit\ndef k(n): return __import__('forms').program(n)"
    )
    env = {"TILELANG_CACHE_DIR": os.fsdecode(bytes(tmp_path) + b"/caf\xe9"), "TILELANG_DEFAULT_TARGET": "c"}
    load = f"""
        import sys, tlpool
        with tlpool.Pool("cpu") as pool:
            result = pool.submit(tlpool.Job("{FORMS}:lazy", [tlpool.Tensor((4,), "int8").shape[0]])).result()
            artifact = result.artifacts[0]
        assert artifact.source and artifact.host_source and not artifact.compile_remains
        assert "tilelang" not in sys.modules and result.load().get_kernel_source()
    """
    recorded = "import tlpool, k\nwith tlpool.record('a.tlrec'): k.k(4)"
    for code in (load, recorded):
        command = [sys.executable, "-c", stock.RARE_GC + textwrap.dedent(code)]
        subprocess.run(command, env=commands.environment(**env), cwd=tmp_path, check=True)
    assert len(recording.read(tmp_path / "a.tlrec")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("version", ["0.1.12", "0.1.16"])
def test_a_read_only_cache_serves_stock_tilelang_check_and_warm(tmp_path, cache, version):
    def read_only(*command, status=0):
        script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
        env = commands.environment(version, TILELANG_CACHE_DIR=cache, TILELANG_DEFAULT_TARGET="c")
        whole = [*disks.UNSHARE, "sh", "-c", script, cache, *command]
        done = subprocess.run(whole, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    if not disks.can_mount(tmp_path):
        pytest.skip("needs a mount namespace")
    program = [sys.executable, "-c", stock.RARE_GC + "import forms; forms.lazy(1)"]
    commands.tlpool("record", "-g", "cpu", "-o", "a.tlrec", "--", *program, cwd=tmp_path, version=version)
    commands.tlpool("warm", "a.tlrec", "--cache-dir", cache, cwd=tmp_path, version=version)
    read_only(*commands.TLPOOL, "check", "--", *program)
    (tmp_path / "more.toml").write_text(TABLE.format("cpu", f"{FORMS}:lazy", 5))
    printed = read_only(*commands.TLPOOL, "warm", "a.tlrec", "more.toml", status=1)
    assert "1 cached, 1 failed" in printed and "cannot be written" in printed
    next(cache.glob("*/*/.staging")).rmdir()  # as an earlier tlpool left it
    assert ".staging" in read_only(*commands.TLPOOL, "check", "a.tlrec", status=1)


@pytest.mark.slow
def test_through_a_link_the_key_is_the_programs(tmp_path, cache):
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "k.py").write_text(
        "import tilelang, tilelang.language as T\n@tilelang.jit\ndef k(n):\n @T.prim_func\n"
        " def main(x: T.Tensor((n,), 'int32')):\n  with T.Kernel(1): T.device_assert(x[0] > 0)\n return main"
    )
    (tmp_path / "real" / "s.toml").write_text(TABLE.format("H100", "k.py:k", 1))
    (tmp_path / "link").symlink_to("real")
    warned = commands.tlpool("warm", tmp_path / "link" / "s.toml", "--cache-dir", cache).stderr
    assert f"as {tmp_path}/link/k.py" in warned
    stock.assert_hits(cache, "import k; k.k(1)", cwd=(tmp_path / "link").resolve())


@pytest.mark.slow
def test_a_library_that_moves_the_cache_is_named(tmp_path, monkeypatch):
    def run(*words, status=0):
        done = commands.tlpool(*words, cwd=tmp_path, status=status, HOME=tmp_path)
        return done.stdout + done.stderr

    monkeypatch.delenv("TILELANG_CACHE_DIR")
    moves = (
        f"import os; os.environ.setdefault('TILELANG_CACHE_DIR', '{tmp_path}/own')\nfrom forms import lazy"
    )
    (tmp_path / "library.py").write_text(stock.RARE_GC + moves)
    (tmp_path / "s.toml").write_text(TABLE.format("cpu", "library.py:lazy", 4))
    run("record", "-g", "cpu", "-o", "a.tlrec", "--", sys.executable, "-c", "import library; library.lazy(4)")
    warmed = run("warm", "s.toml", "a.tlrec", status=1)
    assert "1 built, 1 failed" in warmed and warmed.count(f"cache to {tmp_path}/own") == 2
    assert "1 miss, 1 failed" in run("check", "s.toml", "a.tlrec", status=1)
    assert "1 built" in run("warm", "s.toml", "--cache-dir", "own")
    assert "1 hit" in run("check", "a.tlrec", "--cache-dir", "own")


@pytest.mark.parametrize(
    ("card", "env", "named"),
    [
        (None, {}, None),
        ("NVIDIA H100 80GB HBM3", {"TILELANG_EXECUTION_BACKEND": "auto"}, None),
        ("NVIDIA B200", {}, "NVIDIA B200"),
        ("NVIDIA H200", {}, "NVIDIA H200"),
        (None, {"TILELANG_DEFAULT_TARGET": '{"kind": "cuda", "arch": "sm_80"}'}, "sm_80"),
        (None, {"TILELANG_EXECUTION_BACKEND": "cython"}, "TILELANG_EXECUTION_BACKEND"),
        (None, {"TILELANG_LAYOUT_COST_MODEL": "io-aware"}, "TILELANG_LAYOUT_COST_MODEL"),
    ],
)
def test_a_recording_is_checked_for_this_machines_gpu_and_variables(tmp_path, card, env, named):
    """With a script for nvidia-smi, since a test cannot have each card."""
    row = f"0, GPU-1, {card}, 9.0"
    (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\necho "{row}"')
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = {**env, "PATH": f"{tmp_path}:{os.environ['PATH']}"} if card else env
    if not card and gpus.local_card():
        env["CUDA_VISIBLE_DEVICES"] = ""
    caches.run(tmp_path / "cache", "unpack", caches.SAMPLES / "v1.tlpack")
    command = [*commands.TLPOOL, "check", caches.RECORDING, "--cache-dir", tmp_path / "cache"]
    printed = subprocess.run(command, env=commands.environment(**env), capture_output=True, text=True).stdout
    here = [line for line in printed.splitlines() if " here" in line or "machine's GPU" in line]
    assert any(named in line for line in here) if named else not here, printed


def test_a_variable_that_the_program_sets_itself_is_no_difference():
    backend = {"TILELANG_EXECUTION_BACKEND": "nvrtc"}
    own, given = (
        msgspec.structs.replace(RECORDED[0], env=backend, set_by_program=n) for n in ((*backend,), ())
    )
    assert not list(this_machine.other_variables(own))
    assert list(this_machine.other_variables(given)) == [
        "TILELANG_EXECUTION_BACKEND: unset here, 'nvrtc' in the recording"
    ]


def test_a_local_version_label_is_the_same_release(monkeypatch):
    monkeypatch.setattr(toolchain, "version_of", lambda _: "0.1.12+cu128")
    monkeypatch.setenv("TILELANG_CACHE_DIR", "a:b")
    with pytest.raises(ValueError, match="list of folders"):
        toolchain.require(gpus.resolve("cpu"))


def test_a_failure_of_the_machine_is_no_verdict_on_a_config(cache):
    causes = {
        "a": "nvcc could not write: No space left on device",
        "b": 'nvcc: error: identifier "f" is undefined',
    }
    cache.mkdir()
    notes.write(Cache([cache]), notes.Note(1, "H100", RECORDED[0].request, unbuildable=causes))
    assert list(unbuildable.causes(Cache([cache]), [RECORDED[0].request.key])) == ["b"]
