"""A worker's process, as its owner sees it: the pool on one machine, an actor on a cluster."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping

from tlpool.process import framing, limits, scratch, tree


class WorkerGone(Exception):
    pass


class WorkerHandle:
    def __init__(
        self, program: str = "tlpool.worker.main", *arguments: str, env: Mapping[str, str] = os.environ
    ) -> None:
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(limits.silence_seconds())
        self._scratch, self._lock = scratch.new_scratch()
        self._closing = threading.Lock()
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        with theirs:
            # Its own session: Ctrl-C is the caller's to handle, and the session's id finds all that is ours.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", program, str(theirs.fileno()), self._scratch, *arguments],
                env={**env, "PYTHONPATH": path, tree.MARK: self._scratch.name},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def send(self, message: bytes) -> None:
        try:
            self._channel.sendall(framing.frame(message), socket.MSG_NOSIGNAL)
        except OSError:
            self._hang_up()  # so that `receive` reports it

    def receive(self) -> bytes:
        try:
            return framing.receive(self._channel)
        except TimeoutError:
            raise WorkerGone("the worker stopped answering") from None
        except (EOFError, OSError):
            raise WorkerGone("the worker died") from None

    def close(self) -> None:
        with self._closing:
            if self._channel.fileno() < 0:
                return
            self._hang_up()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1.5)
            # Unless it has cleaned up. Where SIGCHLD is ignored, the status of a killed one reads 0 too.
            if self._process.returncode != 0 or self._scratch.exists():
                tree.end(lambda: tree.remains(self._scratch, self._process.pid))
            self._process.wait()
            self._channel.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
            self._lock.close()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
