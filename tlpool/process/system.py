"""What Linux offers for leaving no process behind."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_libc = ctypes.CDLL(None)


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)


def wake_when_orphaned() -> None:
    """A process that was stopped could otherwise never notice that its parent has died."""
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)


def prefer_for_oom_kill(pid: int) -> None:
    """If the kernel must kill for memory, it takes the largest such process, and no worker or caller."""
    with contextlib.suppress(OSError):
        Path(f"/proc/{pid}/oom_score_adj").write_text("1000")


def adopt_orphans() -> None:
    """Descendants that lose their parent become this process's children, so none can get away."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reset_signals() -> None:
    """Ray hands down a blocked SIGINT and may ignore SIGCHLD, under which every exit status reads 0."""
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def kill(pid: int, number: int = signal.SIGKILL) -> None:
    """Like os.kill, where a negative id is a process group; the target may be gone."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


@contextlib.contextmanager
def naming_killed_tools() -> Iterator[None]:
    """TileLang reports a compiler that was killed like one that refused its input. This tells them apart."""
    stock_wait = subprocess.Popen.wait
    killed = False

    def wait(tool: "subprocess.Popen[Any]", timeout: float | None = None) -> int:
        nonlocal killed
        code = stock_wait(tool, timeout)
        killed |= code == -signal.SIGKILL
        return code

    subprocess.Popen.wait = wait  # type: ignore[method-assign,assignment]
    try:
        yield
    except Exception as error:
        if killed and "timed out" not in str(error):  # TileLang kills what passes its own time limit
            raise ChildProcessError("a compiler died of signal 9") from None
        raise
    finally:
        subprocess.Popen.wait = stock_wait  # type: ignore[method-assign]
