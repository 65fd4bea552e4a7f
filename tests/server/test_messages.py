"""What each end does with a message that no sound peer sends."""

import json
import socket

import msgspec
import pytest

from tests.support import caches
from tlpool.core import recording
from tlpool.core.messages import Call, Heartbeat, JobEnvironment, Origin
from tlpool.process import framing
from tlpool.server import connection, protocol

KERNEL = recording.read(caches.RECORDING)[0]
CALL = Call(JobEnvironment(KERNEL.gpu, {}), Origin(None, None, ()), ())
SUBMIT = protocol.Submit(0, protocol.Terms(0, ("/c",), ("/c",), True), CALL, 60.0, 0, ("a.tlrec", KERNEL))


@pytest.mark.parametrize(
    ("place", "value", "why"),
    [
        (["terms", "roots"], [], "lacks a cache"),
        (["terms", "destination"], ["/a\0"], "a path or a variable"),
        (["call", "environment", "cwd"], "/\ud800", "a path or a variable"),
        pytest.param(["call", "environment", "cwd"], "/a" * 3000, "a path or a variable", id="a long path"),
        (["timeout"], float("nan"), "positive timeout"),
        (["priority"], 1 << 70, "too large"),
        (["recorded", 1, "request", "entry"], "../outside", "not its cache entry"),
        (["recorded", 1, "cache_dir"], ":", "empty path"),
    ],
)
def test_a_job_that_would_break_the_shared_dispatcher_is_refused_as_it_is_read(place, value, why):
    def decoded():
        return framing.Decoder(protocol.FromClient).decode(b"\xc1" + json.dumps(document).encode())

    document = inner = json.loads(msgspec.json.encode(SUBMIT))
    assert decoded() == SUBMIT
    for step in place[:-1]:
        inner = inner[step]
    inner[place[-1]] = value
    with pytest.raises(framing.BadMessage, match=why):
        decoded()


@pytest.mark.parametrize(
    "answer",
    [
        b"\xff" * 8,
        *map(
            framing.frame, [b"", b"\x81\xa4type\xa2\xff\xfe", b"\xc1" + b"[" * 5000, framing.encode(SUBMIT)]
        ),
    ],
    ids=["a false length", "nothing", "not UTF-8", "deep", "a request"],
)
def test_a_server_whose_answer_cannot_be_understood_is_lost(answer, monkeypatch):
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(connection, "_connect_or_start", lambda _: ours)
    with ours, theirs:
        theirs.sendall(framing.frame(framing.encode(Heartbeat())) + answer)
        with pytest.raises(connection.ServerLost, match="answer cannot be understood"):
            connection.ServerConnection(None).receive()
