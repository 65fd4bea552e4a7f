"""Running code on stock TileLang, in a fresh process that never imports tlpool."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
KERNELS = ROOT / "tests" / "kernels"
SAMPLES = ROOT / "configs" / "kernels.py"

# The collector is a fifth of a short process that imports TileLang: during the import, and again at exit.
RARE_GC = "import atexit, gc; gc.set_threshold(1_000_000); atexit.register(gc.freeze)\n"
_PRELUDE = """
import sys, types, torch, tilelang, tilelang.language as T
sys.modules["tlpool"] = None
tilelang.set_log_level("ERROR")

def target(arch):
    tilelang.env.TILELANG_DEFAULT_TARGET = "c" if arch == "cpu" else {"kind": "cuda", "arch": arch}

def pretend_h100():
    card = types.SimpleNamespace(
        name="NVIDIA H100 80GB HBM3", major=9, minor=0, multi_processor_count=132, warp_size=32,
        shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472,
        max_threads_per_multi_processor=2048, regs_per_multiprocessor=65536, L2_cache_size=50 << 20,
    )
    vars(torch.cuda).update(
        is_available=lambda: True, current_device=lambda: 0, get_device_properties=lambda *_: card,
        get_device_capability=lambda *_: (9, 0), get_device_name=lambda *_: card.name,
    )
"""
_NO_COMPILING = """
def refuse(self, func, *_):
    raise AssertionError(f"cache miss: {func.attrs['global_symbol']}")
tilelang.JITKernel._compile_and_create_adapter = refuse
"""


def python(code, env=None, cwd=None, timeout=900):
    """Returns what the code printed. tests/kernels and configs are on its path."""
    path = [str(cwd or ROOT), str(KERNELS), str(SAMPLES.parent), os.environ.get("PYTHONPATH", "")]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path)), **(env or {})}
    done = subprocess.run(
        [sys.executable, "-c", RARE_GC + textwrap.dedent(code)],
        env=env,
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def build(cache, code, arch="sm_90a", env=None, cwd=None, prelude=""):
    """`arch=None` leaves the target to TileLang. The code may call `target(arch)` to change it."""
    default = {
        "TILELANG_DEFAULT_TARGET": "c" if arch == "cpu" else json.dumps({"kind": "cuda", "arch": arch})
    }
    settings = {"TILELANG_CACHE_DIR": str(cache), **(default if arch else {}), **(env or {})}
    return python(_PRELUDE + prelude + textwrap.dedent(code), settings, cwd)


def assert_hits(cache, code, arch="sm_90a", env=None, cwd=None):
    """Fails if the code compiles anything."""
    return build(cache, code, arch, env, cwd, _NO_COMPILING)
