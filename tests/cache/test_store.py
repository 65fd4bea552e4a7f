import errno
import hashlib
import json
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tlpool import SetupError
from tlpool.cache import entries
from tlpool.cache.store import Cache, CacheError
from tlpool.core import retry
from tlpool.core.messages import Entry

PATH = "0.1.16/linux-x86_64/kernels/abc"


def entry(library=b"code", path=PATH):
    files = {"device_kernel.cu": b"d", "host_kernel.cu": b"h", "params.json": b"{}", "executable.so": library}
    listed = {
        name: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
    }
    return Entry(path, {**files, "manifest.json": json.dumps({"version": 1, "files": listed}).encode()})


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retry, "CACHE_PAUSES", (0.001,) * len(retry.CACHE_PAUSES))


@pytest.fixture
def store(cache):
    opened = Cache([cache])
    opened.open_for_writing()
    return opened


def test_the_first_writer_wins_and_no_two_builds_are_mixed(store):
    rivals = [entry(b"%d" % n) for n in range(16)]
    with ThreadPoolExecutor(16) as threads:
        assert set(threads.map(store.publish, rivals)) == {store.root / PATH}
    winner = entries.read(store.root, PATH)
    assert winner in rivals
    store.publish(entry(b"late"))
    assert entries.read(store.root, PATH) == winner
    assert not list((store.root / "tlpool" / "staging").iterdir())


@pytest.mark.parametrize("name", entry().files)
@pytest.mark.parametrize("harm", [Path.unlink, lambda file: file.write_bytes(b"[1]")])
def test_a_damaged_entry_is_moved_aside(store, name, harm):
    harm(store.publish(entry()) / name)
    assert store.find(PATH) is None
    assert len(list((store.root / "tlpool" / "damaged").iterdir())) == 1
    assert store.publish(entry()) == store.find(PATH)


def test_an_unreadable_entry_is_reported_and_left(store, monkeypatch):
    folder = store.publish(entry())

    def stale(_):
        raise OSError(116, "Stale file handle")

    monkeypatch.setattr(Path, "read_bytes", stale)
    with pytest.raises(CacheError, match="Stale file handle"):
        store.find(PATH)
    assert (folder / "executable.so").exists()


@pytest.mark.parametrize(
    "bad", [entry(path="../out"), Entry(PATH, {**entry().files, "executable.so": b"cut"})]
)
def test_a_bad_entry_is_never_published(store, bad):
    with pytest.raises(CacheError):
        store.publish(bad)
    assert not (store.root / bad.path).exists()


def test_later_roots_are_read_and_never_changed(store, tmp_path):
    layered = Cache([tmp_path / "first", store.root])
    folder = store.publish(entry())
    assert layered.find(PATH) == folder
    (folder / "params.json").unlink()
    assert layered.find(PATH) is None
    assert folder.exists()


def test_a_root_with_sgid_is_shared_with_its_group(cache):
    cache.mkdir()
    cache.chmod(0o2775)
    previous = os.umask(0o077)
    try:
        folder = Cache([cache]).publish(entry())
    finally:
        os.umask(previous)
    paths = (folder.parent, folder, folder / "executable.so", folder / "params.json")
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o2775, 0o2755, 0o755, 0o644]


def fail_at(monkeypatch, number, calls):
    """Make these of the calls that reach the file system fail, and count them all."""
    made = []

    def failing(function):
        def call(*args, **options):
            made.append(function)
            if len(made) in calls:
                raise OSError(number, os.strerror(number))
            return function(*args, **options)

        return call

    for name in ("stat", "lstat", "open", "mkdir", "rename", "listdir", "fsync"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    monkeypatch.setattr(Path, "read_bytes", failing(Path.read_bytes))
    return made


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EBUSY])
def test_a_passing_error_at_any_step_costs_nothing(tmp_path, monkeypatch, number):
    for step in range(1, 1000):
        store = Cache([tmp_path / f"{step}"])
        with monkeypatch.context() as patch:
            made = fail_at(patch, number, (step, step + 1))
            store.open_for_writing()
            found = store.publish(entry()), store.find(PATH), store.read(PATH)
        assert found == (store.root / PATH, store.root / PATH, entry())
        assert not (store.root / "tlpool" / "damaged").exists()
        if len(made) < step:
            break
    assert step > 30


def test_a_lasting_error_is_waited_for_only_once(store, monkeypatch):
    with monkeypatch.context() as patch:
        made = fail_at(patch, errno.ESTALE, range(1000))
        for _ in range(10):
            with pytest.raises(CacheError, match="Stale file handle"):
                store.find(PATH)
    assert len(made) == len(retry.CACHE_PAUSES) + 10


def hide(monkeypatch, path, looks):
    remaining = iter(range(looks))

    def late(function):
        def call(name, **options):
            if name == path and next(remaining, None) is not None:
                raise FileNotFoundError(errno.ENOENT, "not yet")
            return function(name, **options)

        return call

    for name in ("stat", "lstat"):
        monkeypatch.setattr(os, name, late(getattr(os, name)))


@pytest.mark.parametrize("late", ["", *entry().files])
def test_a_rivals_entry_that_shows_late_stands(store, monkeypatch, late):
    folder = store.publish(entry(b"first"))
    hide(monkeypatch, folder / late, looks=4)
    assert store.publish(entry(b"second")) == folder
    assert store.read(PATH) == entry(b"first")
    assert not (store.root / "tlpool" / "damaged").exists()


def test_the_next_run_clears_what_a_killed_writer_staged_and_nothing_else(store):
    code = (
        "import os, pathlib, sys; from tlpool.cache.store import Cache\n"
        "with Cache([pathlib.Path(sys.argv[1])]).staging(): os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", code, store.root], check=True)
    (dead,) = (store.root / "tlpool" / "staging").iterdir()
    (elsewhere := dead.with_name(f"other{dead.name}")).mkdir()
    with store.staging() as ours:
        Cache([store.root]).open_for_writing()
        assert set(dead.parent.iterdir()) == {ours, elsewhere}


def test_a_cache_that_can_be_neither_written_nor_searched_is_refused_by_name(tmp_path, monkeypatch):
    def vanished(*_):
        raise FileNotFoundError

    (tmp_path / "tlpool").touch()
    monkeypatch.setattr(type(tmp_path), "glob", vanished)
    with pytest.raises(SetupError, match="cannot be written"):
        Cache([tmp_path]).open()
