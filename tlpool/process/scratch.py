"""The scratch folder of a worker or a rehearsal, which the next worker clears if its owner is killed."""

import contextlib
import fcntl
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tlpool.process import tree

# With the kernel's id, since on a shared TMPDIR a lock may be unseen by other machines.
_SCRATCH_PREFIX = f"tlpool-worker-{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}-"
# In a scratch path. TileLang reads a cache's as a list, and nvcc puts its files' names through a shell.
_UNUSABLE = frozenset(':"$`\\')
_GRACE_SECONDS = 3


def scratch_parent() -> str:
    return "/tmp" if _UNUSABLE & set(tempfile.gettempdir()) else tempfile.gettempdir()


def new_scratch(suffix: str = "") -> tuple[Path, IO[str]]:
    """A scratch folder, held until the file is closed. Any that nobody holds is cleared by `owning`."""
    while True:  # it may be cleared before it is held
        scratch = Path(tempfile.mkdtemp(suffix, _SCRATCH_PREFIX, scratch_parent()))
        with contextlib.suppress(FileNotFoundError):
            return scratch, _lock(scratch, fcntl.LOCK_SH)


@contextlib.contextmanager
def owning(scratch: Path) -> Iterator[None]:
    """Hold a scratch folder and remove it afterwards. Also clears up after workers that were killed."""
    with _lock(scratch, fcntl.LOCK_SH):
        try:
            for other in set(scratch.parent.glob(f"{_SCRATCH_PREFIX}*")) - {scratch}:
                with contextlib.suppress(OSError):
                    if other.lstat().st_uid == os.getuid():
                        with _lock(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                            tree.end(functools.partial(tree.remains, other))
                            shutil.rmtree(other)
            yield
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def guarded() -> Iterator[Path]:
    """A scratch folder for a user's program, which does not end its own children as a worker does.

    The folder, and every process that has its name as `tree.MARK`, go at the end or when this one is killed.
    """
    scratch, lock = new_scratch(tree.OF_A_PROGRAM)
    clear = [sys.executable, "-P", "-m", __name__, str(scratch)]
    with (
        lock,
        subprocess.Popen(  # it waits as a shell, which costs nothing, and a line dismisses it
            ["/bin/sh", "-c", 'read -r _ || exec "$@"', "sh", *clear],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        ) as guard,
    ):
        try:
            yield scratch
        finally:
            try:
                _clear(scratch)
            finally:
                guard.communicate(b"\n")


def _clear(scratch: Path) -> None:
    tree.end(functools.partial(tree.remains, scratch), _GRACE_SECONDS)
    shutil.rmtree(scratch, ignore_errors=True)


def _lock(scratch: Path, kind: int) -> IO[str]:
    with contextlib.ExitStack() as on_failure:
        lock = on_failure.enter_context((scratch / "lock").open("a+"))
        fcntl.flock(lock, kind)
        # Whoever held it before may have cleared the folder, and a third may have made a new lock since.
        if not os.path.samestat(os.fstat(lock.fileno()), (scratch / "lock").stat()):
            raise FileNotFoundError(lock.name)
        on_failure.pop_all()
    return lock


if __name__ == "__main__":
    _clear(Path(sys.argv[1]))
