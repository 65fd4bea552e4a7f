"""The server's folder, the counts in it, and which server a process may use."""

import json
import os
import shutil
import socket
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tlpool
from tests.support import commands, processes, stock
from tlpool.server import connection, counts, folder, identity, protocol, running
from tlpool.server.counts import Counts


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Too long a path for a socket's address."""
    monkeypatch.setenv(folder.VARIABLE, str(path := tmp_path / ("a long name " * 10)))
    yield path
    for each in running.servers():
        each.stop()


def test_a_new_or_empty_folder_is_made_private_and_one_with_other_uses_is_refused(home):
    for _ in range(2):
        with folder.opened(home):
            assert stat.S_IMODE(home.stat().st_mode) == 0o700
        home.chmod(0o755)
    (home / "notes.txt").touch()
    with pytest.raises(connection.ServerLost, match="is open to other users"):
        connection.ServerConnection(identity.current())
    assert stat.S_IMODE(home.stat().st_mode) == 0o755 and os.listdir(home) == ["notes.txt"]


def test_another_users_folder_or_socket_is_refused(home, monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs, folder.opened(home):
        assert protocol.is_own_user(ours)
        other = os.getuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: other)
        monkeypatch.setattr(os, "getuid", lambda: other)
        assert not protocol.is_own_user(ours)
    with pytest.raises(connection.ServerLost, match="is another user's"):
        connection.ServerConnection(identity.current())


def test_clients_that_start_at_once_over_a_stale_socket_get_one_server_which_ends_when_idle(
    home, monkeypatch
):
    monkeypatch.setenv("TLPOOL_SERVER_IDLE_SECONDS", "0.1")
    wanted = identity.current()
    with folder.opened(home) as inside, socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(inside / wanted.socket_name))
    assert not connection.is_up()
    with ThreadPoolExecutor(8) as threads:
        clients = list(threads.map(connection.ServerConnection, [wanted] * 8))
    assert len(running.servers()) == 1 and connection.is_up()
    for client in clients:
        client.close()
    processes.until(lambda: not running.servers())
    processes.assert_none_left()
    assert not list(home.glob("*.sock")) and "it was idle" in (home / folder.LOG).read_text()


def test_a_variable_either_names_another_server_or_is_kept_from_it(monkeypatch):
    first = identity.current()
    for name in (
        "TILELANG_CACHE_DIR",
        "NVCC_APPEND_FLAGS",
        "CUDA_VISIBLE_DEVICES",
        "LOCAL_RANK",
        "API_TOKEN",
    ):
        monkeypatch.setenv(name, "1")
        assert identity.current() == first and name not in first.env
    names = {first.socket_name, identity.current("auto").socket_name}
    for name in ("CPATH", "CUDA_HOME", "TL_TEMPLATE_PATH", "TLPOOL_SPEEDUPS_OFF"):
        monkeypatch.setenv(name, "/other")
        names.add(identity.current().socket_name)
    assert len(names) == 6


@pytest.mark.slow
def test_each_name_of_a_python_and_a_child_of_a_tilelang_program_use_one_server():
    code = "from tlpool.server import identity; print(identity.current().socket_name)"
    child = f"import subprocess, sys, tilelang; subprocess.run([sys.prefix + '/bin/python3', '-c', {code!r}])"
    assert stock.python(f"{child}; {code}").split() == [identity.current().socket_name] * 2


def test_an_edited_package_or_a_new_one_is_an_upgrade(tmp_path):
    (package := tmp_path / "package").mkdir()
    (package / "__init__.py").touch()
    watched = [str(package), str(tmp_path)]
    first = identity.digest(watched)
    (package / "__pycache__").mkdir()
    (tmp_path / "script.py").touch()
    assert identity.digest(watched) == first
    (package / "__init__.py").write_text("edited = True")
    second = identity.digest(watched)
    (tmp_path / "library-2.0.dist-info").mkdir()
    assert len({first, second, identity.digest(watched)}) == 3


def test_an_edit_to_a_checkout_of_tilelang_or_to_other_templates_is_an_upgrade(tmp_path, monkeypatch):
    monkeypatch.setattr(identity.known, "package_folder", lambda: tmp_path / "tilelang")
    monkeypatch.setenv("TL_TEMPLATE_PATH", str(tmp_path / "own"))
    watched = identity.current().watched
    digests = {identity.digest(watched)}
    for name in ("build/lib/libtilelang.so", "src/tl_templates/cuda/copy.h", "own/tl_templates/cuda/copy.h"):
        (tmp_path / name).parent.mkdir(parents=True)
        digests.add(identity.digest(watched))
        (tmp_path / name).touch()
        assert identity.digest(watched) not in digests


def test_stats_reads_the_stored_counts_adds_to_them_and_zeroes_them(home):
    home.mkdir(0o700)
    shutil.copy(stock.ROOT / "tests" / "samples" / counts.FILE, home)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(counts.add, [Counts(misses=1, fallbacks=1, fallback_reasons={"server": 1})] * 20))
    assert json.loads(commands.tlpool("stats", "--json").stdout) == {
        "version": 1,
        "hits": 5,
        "misses": 30,
        "built": 4,
        "shared": 3,
        "pulled": 0,
        "timeouts": 1,
        "fallbacks": 22,
        "fallback_reasons": {"callback": 2, "server": 20},
        "built_ahead": 6,
        "seconds_waited": 7.5,
    }
    assert "    server" in commands.tlpool("stats", "--zero").stdout
    assert counts.read() == Counts()
    (home / counts.FILE).write_text('{"hits": ')
    counts.add(Counts(hits=1))
    assert counts.read() == Counts(hits=1)


def test_run_keeps_the_programs_output_and_status_even_with_no_folder_for_a_server(tmp_path):
    (tmp_path / "file").touch()
    code = "import os; print('out', flush=True); os.kill(os.getpid(), 15)"
    done = commands.tlpool("run", sys.executable, "-c", code, status=-15, TLPOOL_SERVER_DIR=tmp_path / "file")
    assert (done.stdout, done.stderr) == ("out\n", f"tlpool: {Counts()}\n")


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"on_miss": "ignore"}, "on_miss must be"),
        ({"timeout": 0}, "positive number"),
        ({"gpu": "H1000"}, "Unknown GPU"),
        ({"ahead": "missing.tlrec"}, "missing.tlrec"),
        ({"record": "/"}, "plain file"),
    ],
)
def test_enable_refuses_bad_options_and_changes_nothing(options, text):
    before = dict(os.environ)
    with pytest.raises(tlpool.SetupError, match=text):
        tlpool.enable(**options)
    assert dict(os.environ) == before and not running.servers()
