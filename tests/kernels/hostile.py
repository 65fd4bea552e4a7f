"""Jobs that go wrong in each way."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import tilelang
import tilelang.language as T
from forms import lazy, program


def segfault():
    ctypes.string_at(0)


def exits():
    os._exit(0)


def raises():
    print("about to fail")
    raise ValueError("no such tile")


def hangs_in_c(marker=None):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "600"])
    detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
    if marker:
        Path(marker).write_text(str(detached.pid))
    ctypes.PyDLL(None).sleep(600)  # holds the GIL
    ctypes.PyDLL(None).sleep(600)  # asking for the stack ends the first sleep


def invalid_cuda():
    @T.prim_func
    def broken(x: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            x[0] = T.call_extern("float32", "no_such_function", x[1])

    return broken


def hangs_in_nvcc(folder):
    """The compiler waits for ever to read this header."""
    os.mkfifo(header := Path(folder, "never.h"))
    return tilelang.compile(program(80), compile_flags=["-include", str(header)])


def floods():
    for _ in range(200):
        sys.stdout.write("x" * 1_000_000)
    print("the end")
    return lazy(81)


def kills_its_worker():
    worker = next(p for p in psutil.Process().parents() if "tlpool.worker.main" in p.cmdline())
    worker.kill()
    time.sleep(600)


def waits_for(started, go, n):
    Path(started).touch()
    while not Path(go).exists():
        time.sleep(0.05)
    return lazy(n)
