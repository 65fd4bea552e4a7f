"""Failed jobs, saved for `tlpool repro`: a line that states the format, and then MessagePack.

A job holds a pickle and compiler flags, which run code. So only a file of the user's own is read.
"""

import contextlib
import hashlib
import os
import re
import stat
from pathlib import Path

import msgspec

from tlpool.cache.store import OWN_FOLDER, Cache
from tlpool.core.messages import Call
from tlpool.core.recording import RecordedKernel
from tlpool.errors import SetupError, errors_named
from tlpool.process import framing

FORMAT_VERSION = 1
FOLDER = f"{OWN_FOLDER}/failures-v{FORMAT_VERSION}"
SUFFIX = ".tlfail"
MAX_FILES = 500
MAX_BYTES = 256 << 20  # of all that a user has in a cache


class SavedFailure(msgspec.Struct, frozen=True):
    label: str
    error: str  # its first line
    call: Call
    python: str  # the versions that it failed under
    tilelang: str | None
    recorded: RecordedKernel | None = None
    key: str | None = None  # of the kernel that failed, if the job got so far
    config: str | None = None  # if it is one of an `@autotune` call
    withheld: tuple[str, ...] = ()  # the variables that it had, and that may hold credentials


def save(cache: Cache, failure: SavedFailure) -> Path | None:
    """None if it cannot be kept. Equal failures share a file, and the oldest make room."""
    data = b"tlpool failure %d\n" % FORMAT_VERSION + framing.encode(failure)
    name = hashlib.sha256(b"%d " % os.geteuid() + data).hexdigest()[:12]
    file = cache.root / FOLDER / f"{name}{SUFFIX}"
    if len(data) > MAX_BYTES or not os.path.isdir(cache.root):  # a temporary cache must stay gone
        return None
    try:
        cache.make_folder(file.parent)
        _make_room(file, len(data))
        with cache.staging() as folder:
            with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as stream:
                stream.write(data)
            (folder / name).replace(file)
    except OSError:
        return None
    return file


def read(path: Path) -> SavedFailure:
    if path.suffix == SUFFIX and not os.path.lexists(path):
        raise SetupError(
            f"{path} is not there. Only the newest failures are kept, and `tlpool cache prune` removes them. "
            "Build the job again to get a new command."
        )
    with errors_named(path), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        heading = re.fullmatch(rb"tlpool failure (\d+)\n", file.readline(64) or b"")
        if not heading or status.st_size > MAX_BYTES:
            raise SetupError(f"{path} is not a saved failure. Give the file that `tlpool warm` has named.")
        if int(heading[1]) != FORMAT_VERSION:
            raise SetupError(f"{path}: format {int(heading[1])} needs a newer tlpool.")
        if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise SetupError(
                f"{path} is another user's, or others may write it, and repeating a failure runs its code. "
                "If you trust it, make a copy of your own with `install -m 600`."
            )
        data = file.read()
    try:
        failure: SavedFailure = framing.Decoder(SavedFailure).decode(data)
    except (msgspec.DecodeError, ValueError, RecursionError):
        raise SetupError(f"{path} is cut short or damaged. Build the job again to get a new one.") from None
    return failure


def _make_room(new: Path, size: int) -> None:
    own = []
    for file in new.parent.glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):
            if file != new and (status := file.lstat()).st_uid == os.geteuid():
                own.append((status.st_mtime_ns, status.st_size, file))
    for count, (_, held, file) in enumerate(sorted(own, reverse=True), 2):
        if (size := size + held) > MAX_BYTES or count > MAX_FILES:
            file.unlink(missing_ok=True)
