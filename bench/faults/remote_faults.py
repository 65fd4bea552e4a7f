"""The faults of the remote. One that strikes a single transfer returns its effect.

Any other has a wave to itself, and returns whether it landed.
"""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from bench.faults.remote import ALONE, NEW, STORED, Wave
from bench.faults.round import PATIENCE_SECONDS, Kind, require, wait
from tests.support import loopback
from tlpool.cache import entries
from tlpool.cache.remote import names, objects
from tlpool.server import running

_SHORT_SECONDS = 3  # the limit of a request that is meant to fail
Objects = dict[str, bytes]
Change = Callable[[Wave, Objects, str], bytes]


class Effect(NamedTuple):
    on_the_way: str | None  # as the proxy names it
    statuses: tuple[str, ...]  # in which the kernel's job may end


def _cut(wave: Wave, whole: Objects, name: str) -> bytes:
    return whole[name][: wave.chance.randrange(len(whole[name]))]


def _altered(wave: Wave, whole: Objects, name: str) -> bytes:
    data = bytearray(whole[name])
    data[wave.chance.randrange(len(data))] ^= 1 << wave.chance.randrange(8)
    return bytes(data)


def _swapped(wave: Wave, whole: Objects, name: str) -> bytes:
    return wave.chance.choice([data for other, data in whole.items() if other != name])


def _forged(_wave: Wave, whole: Objects, name: str) -> bytes:
    """Whole in every way, by one who lacks the key."""
    entry, note = objects.decode(parsed := names.parse(name), whole[name], b"")
    forged = objects.Packed(entries.with_file(entry, "host_kernel.cu", b"forged"), note)
    return objects.encode(parsed, forged, b"")


def _one_object(change: Change, wave: Wave, whole: Objects, name: str) -> Effect:
    wave.store.put(name, change(wave, whole, name))
    return Effect(None, ("built",))


def _one_transfer(fault: str, *statuses: str) -> Callable[..., Effect]:
    return lambda *_: Effect(fault, statuses)


def _every_object(change: Change, wave: Wave) -> bool:
    for name in (whole := wave.stored()):
        _one_object(change, wave, whole, name)
    wave.finish(wave.warm(), [1])
    require(set(wave.statuses.values()) == {"built"}, "a bad object was used")
    wave.output(wave.start("cache", "verify", "--remote", wave.url))  # the builds have replaced them
    return True


def _on_the_way(fault: str, share: float, wave: Wave) -> bool:
    struck = []

    def strike(*_: str) -> str | None:
        struck.append(not struck or wave.chance.random() < share)
        return fault if struck[-1] else None

    wave.proxy.fault = strike
    limit = {"TLPOOL_REMOTE_SECONDS": _SHORT_SECONDS} if fault == "hang" else {}
    wave.finish(wave.warm(**limit), [1] if share == 1 else range(3))  # one about reading, one about writing
    return bool(struck)


def _refused_uploads(wave: Wave) -> bool:
    wave.proxy.fault = lambda method, _: "503" if method == "PUT" else None
    wave.finish(wave.warm(), [1])
    return True


@contextlib.contextmanager
def _in_mid_upload(wave: Wave) -> Iterator[Callable[[], None]]:
    """Gives a function that returns when half of an upload has reached the S3 server."""
    before, stalled = wave.stored(), []
    wave.proxy.fault = lambda method, path: stalled.append(path) or "stall" if method == "PUT" else None

    def reached() -> None:
        require(wait(lambda: stalled, PATIENCE_SECONDS), "no upload began")
        time.sleep(0.2)

    yield reached
    time.sleep(0.5)  # for the S3 server to notice
    require(wave.stored() == before, "part of an upload became an object")
    wave.proxy.fault = lambda *_: None


def _kill_caller(wave: Wave) -> bool:
    with _in_mid_upload(wave) as reached:
        process = wave.warm("--workers=1")
        reached()
        process.kill()
        process.communicate()
    wave.finish(wave.warm(), [0])
    return True


def _kill_push(wave: Wave) -> bool:
    wave.finish(wave.warm("--remote-read-only"), [0])
    with _in_mid_upload(wave) as reached:
        process = wave.start("cache", "push", "--cache-dir=second")
        reached()
        process.kill()
        process.communicate()
    return True


def _kill_server(wave: Wave) -> bool:
    with _in_mid_upload(wave) as reached:
        warming = wave.warm()
        reached()
        (server,) = running.servers()
        server.process.kill()
    wave.finish(warming, [0])
    return True


def _two_writers(wave: Wave) -> bool:
    for machine in (machines := ("rival", "second")):
        wave.finish(wave.warm("--remote-read-only", machine=machine), [0], machine)
    wave.proxy.delay, seen = 2, len(wave.proxy.seen)  # so that both find each name free
    for process in [wave.start("cache", "push", "--cache-dir", machine) for machine in machines]:
        wave.output(process)
    wave.proxy.delay = 0
    most = max(Counter(path for method, path in wave.proxy.seen[seen:] if method == "PUT").values())
    require(most <= 2, "a writer wrote an object twice")
    return most == 2


def _with(variables: Callable[[Wave], dict[str, str]], wave: Wave) -> bool:
    before = wave.stored()
    wave.finish(wave.warm(**variables(wave)), [1])
    require(wave.stored() == before, "the remote was changed")
    return True


def _closed_port(wave: Wave) -> bool:
    with loopback.closed_port() as address:
        return _with(lambda _: wave.round.server.variables(port=int(address.rpartition(":")[2])), wave)


_WAYS = {
    "503": "a 503",
    "hang": "no answer",
    "drop": "a dropped connection",
    "cut": "a cut reply",
    "alter": "an altered reply",
}
_CHANGES = {"cut": _cut, "altered": _altered, "swapped": _swapped, "forged": _forged}
_LASTING: dict[str, Callable[[Wave], bool]] = {
    **{
        f"{name} to {which}": partial(_on_the_way, fault, share)
        for fault, name in _WAYS.items()
        for which, share in (("every request", 1), ("a third of the requests", 1 / 3))
    },
    "a 503 to every upload": _refused_uploads,
    **{f"every object is {name}": partial(_every_object, change) for name, change in _CHANGES.items()},
    "kill the caller in mid-upload": _kill_caller,
    "kill a push in mid-upload": _kill_push,
    "kill the server in mid-upload": _kill_server,
    "two writers": _two_writers,
    "a wrong secret": partial(_with, lambda _: {"AWS_SECRET_ACCESS_KEY": "mistyped"}),
    "an unknown access key": partial(_with, lambda _: {"AWS_ACCESS_KEY_ID": "mistyped"}),
    "keys that cannot write": partial(_with, lambda wave: wave.round.server.variables("reader")),
    "a closed port": _closed_port,
}
KINDS = [
    Kind("a 503 to one download", _one_transfer("503", "cached"), 90, (STORED,)),
    Kind("a dropped connection to one download", _one_transfer("drop", "cached"), 90, (STORED,)),
    Kind("a cut reply to one download", _one_transfer("cut", "cached", "built"), 81, (STORED,)),
    Kind("an altered reply to one download", _one_transfer("alter", "built"), 70, (STORED,)),
    Kind("a 503 to one upload", _one_transfer("503"), 50, (NEW,)),
    Kind("a dropped connection to one upload", _one_transfer("drop"), 30, (NEW,)),
    *(
        Kind(f"one object is {name}", partial(_one_object, how), 55, (STORED,))
        for name, how in _CHANGES.items()
    ),
    *(Kind(name, inject, 3, (ALONE,)) for name, inject in _LASTING.items()),
]
