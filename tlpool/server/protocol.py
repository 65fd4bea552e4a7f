"""What a server and its clients say to each other. A client that hangs up cancels all its jobs."""

import os
import socket
import struct

from tlpool.cache.remote.settings import RemoteSettings
from tlpool.core import decoding
from tlpool.core.messages import Call, Cancel, Code, Heartbeat, Message
from tlpool.core.recording import RecordedKernel

MAX_BYTES = 1 << 30
# A kernel that a program waits for goes before `warm`'s, and one that it may never ask for after them.
WAITED_FOR, AHEAD = 1, -1
_CREDENTIALS = struct.Struct("iII")


class Terms(Message, frozen=True):
    """A `Submission`, as data."""

    id: int
    roots: tuple[str, ...]
    destination: tuple[str, ...]
    is_named: bool
    skips_builds: bool = False
    remote: RemoteSettings | None = None


class Submit(Message, frozen=True):
    id: int
    terms: Terms
    call: Call
    timeout: float
    priority: int
    recorded: tuple[str, RecordedKernel] | None  # with its recording's name

    def __post_init__(self) -> None:
        """msgspec runs this as it decodes. All clients share a dispatcher, so none may hand it nonsense."""
        terms, given = self.terms, self.call.environment
        if not (terms.roots and terms.destination and self.timeout > 0):
            raise ValueError("a job lacks a cache, or a positive timeout")
        paths = [*terms.roots, *terms.destination, given.cwd or ""]
        if not (decoding.are_short(paths) and decoding.are_paths([*paths, *given.env, *given.env.values()])):
            raise ValueError("a job holds a path or a variable that no program can have")
        if self.recorded and (flaw := self.recorded[1].flaw()):
            raise ValueError(f"a job {flaw}")


class Done(Message, frozen=True):
    id: int
    result: bytes  # pickled, without its job
    warnings: tuple[str, ...]


class Declined(Message, frozen=True):
    """The server cannot do this client's work."""

    reason: str


FromClient = Submit | Code | Cancel
FromServer = Done | Declined | Heartbeat


def is_own_user(channel: socket.socket) -> bool:
    credentials = channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
