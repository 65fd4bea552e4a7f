"""What Linux offers for leaving no process and no file behind."""

import contextlib
import ctypes
import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
# With the kernel's id, since on a shared TMPDIR a lock may be unseen by other machines.
_SCRATCH_PREFIX = f"tlpool-worker-{Path('/proc/sys/kernel/random/boot_id').read_text()[:8]}-"
# In a scratch path. TileLang reads a cache's as a list, and nvcc puts its files' names through a shell.
_UNUSABLE = frozenset(':"$`\\')

# Names a worker's scratch folder in all that it starts: a daemon has neither its session nor its ancestry.
MARK = "TLPOOL_WORKER"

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


def kill_remains(scratch: Path, session: int | None = None) -> None:
    """Kill every other process with a worker's session or mark, and their descendants, until none is left."""
    for _ in range(100):
        found: list[int] = []
        below: dict[int, list[int]] = defaultdict(list)
        for pid in set(psutil.pids()) - {os.getpid()}:
            with contextlib.suppress(OSError, psutil.Error):
                process = psutil.Process(pid)
                if process.status() != psutil.STATUS_ZOMBIE:
                    below[process.ppid()].append(pid)
                    if os.getsid(pid) == session or process.environ().get(MARK) == scratch.name:
                        found.append(pid)
        if not found:
            return
        while found:
            kill(pid := found.pop())
            found += below.pop(pid, ())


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


def scratch_parent() -> str:
    return "/tmp" if _UNUSABLE & set(tempfile.gettempdir()) else tempfile.gettempdir()


def new_scratch() -> tuple[Path, IO[str]]:
    """A scratch folder, held until the file is closed. Any that nobody holds is cleared by `owning`."""
    while True:  # it may be cleared before it is held
        scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH_PREFIX, dir=scratch_parent()))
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
                            kill_remains(other)
                            shutil.rmtree(other)
            yield
        finally:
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
