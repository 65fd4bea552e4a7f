"""Timing a contender's whole process, and sampling its memory."""

import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil

from tlpool.server import running

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_gb: float
    details: dict


def run(
    name: str,
    workload: str,
    count: int,
    cache: Path,
    address: str | None = None,
    settings: Mapping[str, str] = {},
    server: int | None = None,
) -> Run:
    """The memory of the `server` process's tree counts too."""
    command = [sys.executable, "-m", "bench.contender", name, workload, str(count), *filter(None, [address])]
    env = {**os.environ, **settings, "TILELANG_CACHE_DIR": str(cache)}
    if workload.startswith("real"):  # one kernel includes cuRAND's header, which a small toolkit lacks
        env["CPATH"] = os.path.join(sysconfig.get_path("purelib"), "nvidia", "cu13", "include")
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start = time.monotonic()
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=output, stderr=errors)
        samples, done = [0], threading.Event()
        roots = [process.pid, *filter(None, [server])]
        threading.Thread(target=_sample, args=(roots, samples, done), daemon=True).start()
        process.wait()
        seconds = time.monotonic() - start
        done.set()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise RuntimeError(f"{name} failed:\n{errors.read()[-3000:]}")
        return Run(seconds, max(samples) / 1e9, json.loads(output.read().splitlines()[-1]))


def run_on_a_server(workload: str, count: int, cache: Path) -> Run:
    """The server is up and has built one GEMM, which is none of the workload's."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TLPOOL_SERVER_DIR=folder):
        try:
            pid = run("first", workload, 1, Path(folder, "cache")).details["server"]
            return run("server", workload, count, cache, server=pid)
        finally:
            for server in running.servers():
                server.stop()


def _sample(roots: list[int], samples: list[int], done: threading.Event) -> None:
    """Summed PSS of the process trees. Reading it is slow, so this takes at most 1% of the cores."""
    pause = 0.5
    while not done.wait(pause):
        start, total = time.thread_time(), 0
        for pid in roots:
            with contextlib.suppress(psutil.Error):
                for process in (root := psutil.Process(pid), *root.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        total += process.memory_full_info().pss
        samples.append(total)
        pause = max(0.5, (time.thread_time() - start) * 100 / len(os.sched_getaffinity(0)))
