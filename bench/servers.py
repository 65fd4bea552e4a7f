"""Rehearsing vLLM and SGLang with no GPU, and whether their kernels are then hit.

`python -m bench servers --envs FOLDER`. docs/serving.md says how to make that folder's two environments.
"""

import json
import os
import subprocess
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from bench.measure import ROOT
from tlpool.core import recording

PROGRAMS = ("vllm_kernels", "vllm_engine", "sglang_kernels", "sglang_engine")
_FOLDER = Path(__file__).with_name("programs")
_OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
}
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
        for line in dict.fromkeys([*(line for line in lines if line.startswith("reached:")), *lines[-3:]]):
            print(f"    {line}")

    output = folder / "kernels.tlrec"
    step("record", "-m", "tlpool", "record", "-g", "H100", "-o", output, "--", "python", program)
    if not output.exists():
        return
    step("warm", "-m", "tlpool", "warm", output)
    step("check", "-m", "tlpool", "check", "-g", "H100", "--", "python", program)
    (folder / "calls.json").write_text(json.dumps(_calls(output)))
    step("stock", _FOLDER / "stock_load.py", folder / "calls.json")


def _calls(output: Path) -> list[tuple[str, dict]]:
    """Each kernel's TIR, and the other arguments of its `tilelang.compile`."""
    options = ("out_idx", "pass_configs", "compile_flags")
    requests = [kernel.request for kernel in recording.read(output)]
    return [
        (zlib.decompress(request.tir).decode(), {name: getattr(request, name) for name in options})
        for request in requests
    ]
