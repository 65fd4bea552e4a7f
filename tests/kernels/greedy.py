"""Jobs that take too much, and jobs that meet a fault once."""

import errno
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import tilelang
from forms import lazy, program

EATS = "import time; held = b'x' * ({} << 20); time.sleep(600)"


def eats():
    exec(EATS.format(900))


def eats_in_children():
    """None passes the limit alone."""
    for apart in (False, True, False):
        subprocess.Popen([sys.executable, "-c", EATS.format(300)], start_new_session=apart)
    time.sleep(600)


def forks():
    """Each child's resident size counts all that it shares, and their sum is far past the limit."""
    for _ in range(8):
        if not os.fork():
            time.sleep(600)
    time.sleep(0.5)
    return lazy(1)


def eats_in_nvcc():
    return tilelang.compile(program(2), compile_flags=["-include", "/dev/zero"])


def prints_gigabytes():
    line = b"x" * 1_000_000
    for _ in range(2000):
        os.write(1, line)
    raise ValueError("the end")


def _is_first(marker):
    first = not Path(marker).exists()
    if first:
        Path(marker).touch()
    return first


def is_frozen_once(marker):
    if _is_first(marker):
        os.kill(os.getpid(), signal.SIGSTOP)
    return lazy(3)


def finds_the_disk_full(marker=None):
    """For good, or for two seconds."""
    if marker is None or _is_first(marker) or time.time() - os.path.getmtime(marker) < 2:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return lazy(4)
