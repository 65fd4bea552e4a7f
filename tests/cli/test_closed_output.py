"""A command whose output nobody reads does all its work, and ends with that work's status."""

import json
import os
import subprocess

import pytest

from tests.support import caches, commands

WAYS = ["", ">&-", "2>&-", "<&- >&- 2>&-", "2>/dev/full"]


def unread(folder, words, redirection="", stderr=None):
    """Both streams go to a pipe that its reader has left, unless they are sent elsewhere."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        return subprocess.run(
            ["sh", "-c", f'exec "$@" {redirection}', "sh", *commands.TLPOOL, *words.split()],
            cwd=folder,
            env=commands.environment(TILELANG_CACHE_DIR=folder / "cache", PYTHONUNBUFFERED=1),
            stdout=pipe,
            stderr=stderr or pipe,
            text=True,
            timeout=300,
        )


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "a.tlrec").write_bytes(caches.RECORDING.read_bytes())
    caches.fill(tmp_path / "cache", [caches.kernel(request.key) for request in caches.RECORDED])
    return tmp_path


@pytest.mark.parametrize("redirection", WAYS)
def test_warm_writes_its_report(folder, redirection):
    assert unread(folder, "warm a.tlrec --report r.json", redirection).returncode == 0
    assert json.loads((folder / "r.json").read_text())["counts"]["cached"] == 3


def test_check_writes_its_report(folder):
    assert unread(folder, "check a.tlrec --cache-dir empty --report r.json").returncode == 1
    assert json.loads((folder / "r.json").read_text())["counts"]["miss"] == 3


def test_verify_repairs_every_entry(folder):
    for library in folder.glob("cache/*/*/kernels/*/executable.so"):
        library.write_bytes(b"")
    assert unread(folder, "cache verify --repair").returncode == 0
    assert not list(folder.glob("cache/*/*/kernels/*"))


@pytest.mark.parametrize(
    ("words", "status"),
    [("gpus", 0), ("warm --help", 0), ("warm absent.toml", 2), ("record -o b.tlrec -- true", 2)],
)
def test_the_status_is_the_commands_own(folder, words, status):
    assert unread(folder, words).returncode == status


def test_output_that_a_full_disk_lost_is_an_error_after_the_work(folder):
    done = unread(folder, "warm a.tlrec --report r.json", ">/dev/full", subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr.endswith("error: Standard output could not be written: No space left on device.\n")
    assert json.loads((folder / "r.json").read_text())["counts"]["cached"] == 3
