"""What the tests of targets and settings share."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

from tests.support import stock
from tlpool import Job

CUTEDSL = Path(sys.prefix, "cutedsl")  # scripts/setup installs it
NVRTC_COMPILER = {"pass_configs": {"tl.cuda_compiler": "nvrtc"}}
FAT = {"target": {"kind": "cuda", "arch": "sm_80", "code": ["sm_80", "sm_90"]}}
# With no driver, stock TileLang can find and verify an `nvrtc` entry, and no more.
WITHOUT_DRIVER = """
import os, targets
from tilelang.jit.adapter.nvrtc import NVRTCKernelAdapter
NVRTCKernelAdapter.from_database = lambda **_: types.SimpleNamespace(func=None)
"""


def job(name, *args, **options):
    return Job(f"{stock.KERNELS}/targets.py:{name}", args, options)


def toolkit():
    """NVRTC finds no headers if the nvcc on PATH is a wrapper script."""
    home = "/usr/local/cuda"
    return {"CUDA_HOME": home} if "CUDA_HOME" not in os.environ and os.path.exists(f"{home}/bin/nvcc") else {}


@contextlib.contextmanager
def installed(*folders, **settings):
    """Workers and stock processes started in here find these packages."""
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    with (
        mock.patch.dict(os.environ, PYTHONPATH=path, **toolkit(), **settings),
        mock.patch.object(sys, "path", [*map(str, folders), *sys.path]),
    ):
        yield


def with_cutedsl(**settings):
    return installed(CUTEDSL, CUTEDSL / "nvidia_cutlass_dsl" / "dsl_packages", **settings)
