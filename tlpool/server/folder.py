"""The folder of a user's servers: their sockets, their log and the counts. Nobody else may enter it."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tlpool.errors import SetupError

VARIABLE = "TLPOOL_SERVER_DIR"
LOG = "server.log"
_LOCK_SECONDS = 2


def path() -> Path:
    named = os.environ.get(VARIABLE) or f"{tempfile.gettempdir()}/tlpool-server-{os.getuid()}"
    return Path(os.path.abspath(os.path.expanduser(named)))


@contextlib.contextmanager
def opened(folder: Path) -> Iterator[Path]:
    """Gives a path through the open folder: nobody can swap that, and it is short enough for a socket."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(descriptor)
        if {status.st_uid, folder.lstat().st_uid} != {os.getuid()}:
            raise SetupError(f"The server's folder {folder} is another user's. Name your own in {VARIABLE}.")
        if status.st_mode & 0o077:
            if os.listdir(descriptor):  # it has other uses, or others may have put things there
                raise SetupError(
                    f"The server's folder {folder} is open to other users. "
                    f"Name a private or an empty one in {VARIABLE}."
                )
            os.fchmod(descriptor, 0o700)
        yield Path(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(file: Path) -> Iterator[int]:
    """Gives the file's descriptor. It gives up in time, since a stopped holder would stop every program."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.002)
        yield descriptor
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has forked
    finally:
        os.close(descriptor)
