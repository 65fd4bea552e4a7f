"""A worker's care for its processes and its disk, shown on programs that need no TileLang."""

import asyncio
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import psutil
import pytest

from tests.support import processes
from tlpool.core.messages import Heartbeat
from tlpool.core.retry import RetryableError
from tlpool.process import capacity, framing, limits, scratch, system, tree, watchdog
from tlpool.process.children import Children, ForkedProcess
from tlpool.worker.disk_space import DiskSpace

MIB = 1 << 20


def run_tool(folder, *command):
    async def run():
        return await Children().run(list(map(str, command)), folder, 60)

    return asyncio.run(run())


@pytest.mark.parametrize("size", [0, 2, 100, 5000])
def test_a_compilers_output_that_is_cut_short_is_retryable(tmp_path, size):
    with pytest.raises(RetryableError, match="cut short"):
        run_tool(tmp_path, "sh", "-c", f'head -c {size} /bin/sh > "$1"', "-o", tmp_path / "out")
    assert run_tool(tmp_path, "sh", "-c", 'cat /bin/sh > "$1"', "-o", tmp_path / "out") == (True, "")


def test_what_a_fork_server_makes_while_it_starts_is_in_the_scratch_folder(tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    (tmp_path / "starting.py").write_text("import subprocess; subprocess.run('mktemp')")

    async def start():
        env = {**os.environ, "PYTHONPATH": str(tmp_path), "TMPDIR": str(tmp_path)}
        with contextlib.closing(
            ForkedProcess.start("starting", Heartbeat, Children(), folder, env)
        ) as server:
            await server.exited
            return server.output.take()

    assert Path(asyncio.run(start()).strip()).parent == folder


def test_a_killed_compiler_is_told_from_one_that_refused():
    for script, raised in [("kill -9 $$", ChildProcessError), ("exit 1", subprocess.CalledProcessError)]:
        with pytest.raises(raised), system.naming_killed_tools():
            subprocess.run(["sh", "-c", script], check=True)


@contextlib.contextmanager
def holding(mebibytes):
    code = f"held = b'x' * ({mebibytes} << 20); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        yield child
        child.kill()


def test_when_the_node_runs_out_of_memory_only_the_largest_job_is_killed_and_not_blamed(monkeypatch):
    free = [2000 * MIB]
    monkeypatch.setattr(capacity, "memory", lambda: capacity.Memory(4000 * MIB, free[0]))
    monkeypatch.setattr(capacity, "MEMORY_PER_CORE", 30 * MIB)
    guard = watchdog.Watchdog()
    with holding(1) as small, holding(60) as middling, holding(100) as large:
        for child in (small, middling, large):
            guard.guard(child.pid)
        guard.look()
        assert guard.kill_reason(large.pid) is None
        free[0] = 10 * MIB
        guard.look()
        assert large.wait(60) == -signal.SIGKILL
        assert not guard.kill_reason(large.pid).own_fault
        assert (guard.kill_reason(middling.pid), middling.poll()) == (None, None)
        guard.look()
        assert middling.wait(60) == -signal.SIGKILL
        guard.look()
        assert (guard.kill_reason(small.pid), small.poll()) == (None, None)


def test_an_answer_past_the_limit_is_refused_unread():
    async def receive():
        reader = asyncio.StreamReader()
        reader.feed_data(framing.frame(bytes(11))[:8])
        await framing.receive_async(reader, limit=10)

    with pytest.raises(framing.TooLarge):
        asyncio.run(receive())


def test_a_disk_that_was_full_explains_any_error_and_is_waited_for_once(tmp_path, monkeypatch):
    disk = types.SimpleNamespace(f_blocks=1 << 40, f_bavail=1 << 30, f_frsize=1, f_files=0, f_favail=0)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    monkeypatch.setenv("TLPOOL_SILENCE_SECONDS", "0.1")
    room, error = DiskSpace(tmp_path), "when writing output: No such file or directory"  # as gcc puts it
    assert not room.explains(error, since=0)
    disk.f_bavail = 0
    assert not asyncio.run(room.wait())
    monkeypatch.setenv("TLPOOL_SILENCE_SECONDS", "1000")
    assert not asyncio.run(asyncio.wait_for(room.wait(), 60))
    disk.f_bavail = 1 << 30
    assert room.explains(error, since=0)
    assert asyncio.run(room.wait())


def test_a_small_disk_is_not_full_and_a_small_node_gives_a_job_all_its_memory(tmp_path, monkeypatch):
    disk = types.SimpleNamespace(f_blocks=64, f_bavail=40, f_frsize=MIB, f_files=200, f_favail=100)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    assert not DiskSpace(tmp_path).explains("ValueError: the input was cut short", since=0)
    assert DiskSpace(tmp_path).explains("the output of nvcc was cut short", since=0)
    for total, limit in ((2000, 2000), (6000, 4096), (20000, 10000)):
        monkeypatch.setattr(capacity, "memory", lambda total=total: capacity.Memory(total * MIB, 0))
        assert limits.job_memory() == limit * MIB


def test_a_disk_that_fills_again_much_later_is_waited_for_anew(tmp_path, monkeypatch):
    disk = types.SimpleNamespace(f_blocks=1 << 40, f_bavail=0, f_frsize=1, f_files=0, f_favail=0)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    monkeypatch.setenv("TLPOOL_SILENCE_SECONDS", "0.1")
    room = DiskSpace(tmp_path)

    async def two_spells():
        first = await room.wait()
        await asyncio.sleep(0.6)
        asyncio.get_running_loop().call_soon(setattr, disk, "f_bavail", 1 << 30)
        return first, await room.wait()

    assert asyncio.run(two_spells()) == (False, True)


def test_scratch_that_nobody_holds_is_cleared_even_if_its_worker_never_started(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (held, lock), (dropped, dropped_lock), (ours, our_lock) = (scratch.new_scratch() for _ in range(3))
    dropped_lock.close()
    (tmp_path / f"{dropped.name}-lockless" / "half-removed").mkdir(parents=True)
    (of_another_machine := tmp_path / "tlpool-worker-0000000g-scratch").mkdir()
    with lock, our_lock, scratch.owning(ours):
        assert set(tmp_path.iterdir()) == {held, ours, of_another_machine}


def test_a_new_scratch_whose_lock_was_replaced_while_it_waited_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    flock, contested = fcntl.flock, []

    def after_two_rivals(lock, kind):
        if not contested:
            contested.append(Path(lock.name))
            contested[0].unlink()
            contested[0].touch()
        flock(lock, kind)

    monkeypatch.setattr(fcntl, "flock", after_two_rivals)
    (first, first_lock), (second, second_lock) = scratch.new_scratch(), scratch.new_scratch()
    with first_lock, second_lock, scratch.owning(second):
        assert set(tmp_path.iterdir()) == {first, second}


def test_remains_are_found_by_mark_and_ancestry_and_another_workers_are_spared(tmp_path):
    def start(mark):
        command = ["sh", "-c", "env -i setsid sh -c 'echo $$; exec sleep 60' & wait"]
        return subprocess.Popen(command, env={**os.environ, tree.MARK: mark}, stdout=subprocess.PIPE)

    ours, theirs = tmp_path / f"{os.getpid()}", tmp_path / f"{os.getpid()}0"
    with start(ours.name) as marked, start(theirs.name) as other:
        _, spared = (psutil.Process(int(shell.stdout.readline())) for shell in (marked, other))
        tree.end(lambda: tree.remains(ours))
        marked.communicate(timeout=30)  # the unmarked sleep holds the pipe too
        assert other.poll() is None and spared.status() != psutil.STATUS_ZOMBIE
        tree.end(lambda: tree.remains(theirs))


def test_a_tree_that_keeps_forking_is_ended(tmp_path):
    command = ["sh", "-c", "echo; while :; do setsid sleep 60 & done"]
    env = {**os.environ, tree.MARK: tmp_path.name}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        processes.until(lambda: len(tree.remains(tmp_path)) > 5)
        tree.end(lambda: tree.remains(tmp_path))
        assert shell.communicate(timeout=30)[0] == b""  # each of them held the pipe


def test_a_frozen_worker_ends_when_its_owner_is_killed(tmp_path):
    code = "from tlpool.process.handle import WorkerHandle; handle = WorkerHandle(); input()"
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, env=env) as owner:
        (worker,) = processes.until(psutil.Process(owner.pid).children)
        processes.until(
            lambda: (
                any(file.path.endswith("lock") for file in worker.open_files())
                and "tlpool.worker.main" in worker.cmdline()
            )
        )
        worker.suspend()
        processes.until(lambda: worker.status() == psutil.STATUS_STOPPED)
        owner.kill()
    processes.assert_none_left()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a:b", 'a"b', "a$b", "a`b", "a\\b", "it's é"])
def test_a_tmpdir_that_the_compilers_cannot_use_is_passed_over(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    folder, lock = scratch.new_scratch()
    with lock, scratch.owning(folder):
        assert str(folder.parent) == (str(tmp_path / name) if name == "it's é" else "/tmp")
