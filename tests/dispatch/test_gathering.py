"""A busy caller's helper processes do what its threads would, and their loss costs nothing."""

import os
import signal

import msgspec
import psutil
import pytest

from tests.support import caches
from tlpool.cache import notes
from tlpool.cache.store import Cache, CacheError
from tlpool.core.build_context import BuildContext
from tlpool.core.messages import Built, Entry, Outcome
from tlpool.dispatch import gathering
from tlpool.results import Status


def helpers():
    children = psutil.Process().children()
    return [each for each in children if each.status() != "zombie" and gathering.__name__ in each.cmdline()]


def gather(access, cache, name):
    note = notes.decode(*caches.note(name).files.values())
    note = msgspec.structs.replace(
        note, request=msgspec.structs.replace(note.request, context=BuildContext())
    )
    assert access.find(cache, "H100", note.request)[0] is None
    path = access.publish(
        cache, note, Built(0, Outcome(Status.BUILT), (caches.kernel(name), caches.binary(name)))
    )
    assert access.find(cache, "H100", note.request) == (path, note.usage)
    return note


@pytest.fixture
def access(monkeypatch):
    monkeypatch.setattr(gathering, "LEAST_CORES", 1)
    monkeypatch.setattr(gathering, "BUSY_CALLS", 1)
    yield (made := gathering.Gathering())
    made.close()
    assert not helpers()


def test_helpers_write_the_same_files_and_give_the_same_errors(tmp_path, access, monkeypatch):
    ours, plain = Cache([tmp_path / os.fsdecode(b"a \xff")]), Cache([tmp_path / "b"])
    note = gather(access, ours, "a")
    assert len(helpers()) == 1
    with pytest.raises(CacheError, match=r"is not whole: manifest\.json cannot be understood"):
        access.publish(
            ours, note, Built(0, Outcome(Status.BUILT), (Entry(note.request.entry, {"manifest.json": b""}),))
        )
    monkeypatch.undo()
    gather(gathering.Gathering(), plain, "a")
    assert len(helpers()) == 1 and caches.tree(ours.root) == caches.tree(plain.root)


def test_a_helper_that_is_killed_or_cannot_start_costs_no_kernel(tmp_path, access, monkeypatch):
    cache = Cache([tmp_path])
    gather(access, cache, "a")
    (first,) = helpers()
    first.send_signal(signal.SIGKILL)
    psutil.wait_procs([first], 10)
    pipes = []
    before = signal.signal(signal.SIGPIPE, lambda *_: pipes.append(1))  # a program may let it kill
    try:
        gather(access, cache, "b")
    finally:
        signal.signal(signal.SIGPIPE, before)
    assert not pipes
    (second,) = helpers()
    second.send_signal(signal.SIGKILL)
    monkeypatch.setattr(gathering.sys, "executable", "/bin/false")
    gather(access, cache, "c")
    assert not helpers()
