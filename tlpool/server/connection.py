"""Connecting to the server, and starting it if there is none."""

import contextlib
import json
import os
import socket
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec

from tlpool.core.messages import Heartbeat
from tlpool.errors import SetupError
from tlpool.process import framing, limits
from tlpool.server import folder, identity, protocol
from tlpool.server.identity import ServerIdentity

PROGRAM = "tlpool.server.main"
START_LOCK = "start.lock"
_MAX_LOG_BYTES = 1 << 20
_REPLY = framing.Decoder(protocol.FromServer)


class ServerLost(Exception):
    """The server cannot be reached or cannot do the work, so the client has to."""


class ServerConnection:
    def __init__(self, wanted: ServerIdentity) -> None:
        self._sending = threading.Lock()
        for is_last in (False, True):  # the first may be just ending
            with _as_lost():
                self._channel = _connect_or_start(wanted)
            try:
                self._next()
                return
            except ServerLost as error:
                self.close()
                if is_last or isinstance(error.__cause__, TimeoutError):
                    raise

    def send(self, message: protocol.FromClient) -> None:
        with self._sending, _as_lost():
            # A program may have restored SIGPIPE's default, which would end it.
            self._channel.sendall(framing.frame(framing.encode(message)), socket.MSG_NOSIGNAL)

    def receive(self) -> protocol.Done:
        while isinstance(reply := self._next(), Heartbeat):
            pass
        if isinstance(reply, protocol.Declined):
            raise ServerLost(reply.reason)
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)  # a fork may hold it too
        self._channel.close()

    def _next(self) -> protocol.FromServer:
        with _as_lost():
            reply: protocol.FromServer = _REPLY.decode(framing.receive(self._channel, protocol.MAX_BYTES))
        return reply


def start_early(address: str | None) -> None:
    """So that the server imports TileLang while the program does. Its first miss reports any trouble."""
    with contextlib.suppress(OSError, SetupError, subprocess.SubprocessError):
        _connect_or_start(identity.current(address)).close()


def is_up() -> bool:
    with contextlib.suppress(OSError, SetupError):
        if any(folder.path().glob("*.sock")):
            with folder.opened(folder.path()) as inside:
                _connect(inside / identity.current().socket_name).close()
            return True
    return False


@contextlib.contextmanager
def _as_lost() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise ServerLost("The server stopped answering.") from error
    except (EOFError, ConnectionError) as error:
        raise ServerLost(f"The server ended. Its log is {folder.path() / folder.LOG}.") from error
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ServerLost(f"The server in {folder.path()} cannot be reached: {reason}.") from error
    except (framing.BadMessage, framing.TooLarge) as error:
        raise ServerLost(f"The server's answer cannot be understood: {error}.") from error
    except SetupError as error:
        raise ServerLost(str(error)) from error


def _connect_or_start(wanted: ServerIdentity) -> socket.socket:
    with folder.opened(folder.path()) as inside:
        address = inside / wanted.socket_name
        with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
            return _connect(address)
        with folder.locked(inside / START_LOCK):
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return _connect(address)
            # The starter listens on the server's behalf, so nobody has to poll while that starts.
            address.unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(address))
                listener.listen(socket.SOMAXCONN)
                _start(wanted, listener, inside / folder.LOG)
                return _connect(address)


def _connect(address: Path) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        channel = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        channel.settimeout(limits.silence_seconds())
        channel.connect(str(address))
        if not protocol.is_own_user(channel):
            raise SetupError(f"Another user listens in {folder.path()}.")
        on_failure.pop_all()
    return channel


def _start(wanted: ServerIdentity, listener: socket.socket, log: Path) -> None:
    # Any user can read a command line, so the variables stay out of it.
    described = json.dumps(msgspec.to_builtins(msgspec.structs.replace(wanted, env={})))
    arguments = [folder.path() / wanted.socket_name, described, listener.fileno(), limits.idle_seconds()]
    is_long = log.exists() and log.stat().st_size > _MAX_LOG_BYTES
    with log.open("wb" if is_long else "ab") as output:
        # Through a shell that ends at once, so that the server is no child of the program.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", wanted.python, "-P", "-m", PROGRAM, *map(str, arguments)],
            env=wanted.env,
            cwd=os.sep,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            check=True,
        )
