"""Rehearsing vLLM and SGLang with no GPU, and whether their kernels are then hit.

`python -m bench servers --envs FOLDER`. docs/serving.md says how to make that folder's two environments.
"""

import json
import os
import re
import subprocess
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from bench.measure import ROOT
from tlpool.cache import notes
from tlpool.cache.store import Cache

PROGRAMS = ("vllm_kernels", "vllm_engine", "sglang_kernels", "sglang_engine")
_FOLDER = Path(__file__).with_name("programs")
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
}
_PROGRESS = re.compile(r"^reached:|ran to the end|^[\w.]+Error: ")
_ONLY_LOOPBACK = ("unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def servers(folder: Path, envs: Path, programs: Sequence[str] = PROGRAMS) -> None:
    for name in programs:
        print(f"{name}:")
        (folder / name).mkdir()
        _rehearse(folder / name, envs.absolute() / name.partition("_")[0], _FOLDER / f"{name}.py")


def _rehearse(folder: Path, environment: Path, program: Path) -> None:
    settings = {
        **os.environ,
        **_OFFLINE,
        "HOME": str(folder),  # the servers' own caches start empty, and stay here
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "TILELANG_CACHE_DIR": str(folder / "cache"),
    }

    def step(name: str, *args: object) -> None:
        command = [*_ONLY_LOOPBACK, str(environment / "bin" / "python"), *map(str, args)]
        start = time.monotonic()
        with (folder / f"{name}.log").open("w") as log:
            status = subprocess.call(command, cwd=folder, env=settings, stdout=log, stderr=log)
        print(f"  {name}: status {status} in {time.monotonic() - start:.0f} s")
        lines = (folder / f"{name}.log").read_text().splitlines()
        for line in dict.fromkeys([*filter(_PROGRESS.search, lines), *lines[-1:]]):
            print(f"    {line}")

    step("warm", "-m", "tlpool", "warm", "-g", "H100", "--", "python", program)
    if calls := _calls(folder / "cache"):
        step("check", "-m", "tlpool", "check", "-g", "H100", "--", "python", program)
        (folder / "calls.json").write_text(json.dumps(calls))
        step("stock", _FOLDER / "stock_load.py", folder / "calls.json")


def _calls(cache: Path) -> list[tuple[str, dict]]:
    """Each kernel's TIR, and the other arguments of its `tilelang.compile`."""
    options = ("out_idx", "pass_configs", "compile_flags")
    requests = [note.request for note in notes.read_all(Cache([cache]))]
    return [
        (zlib.decompress(request.tir).decode(), {name: getattr(request, name) for name in options})
        for request in requests
    ]
