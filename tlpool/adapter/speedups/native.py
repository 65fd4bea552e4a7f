"""Building the speed-ups that are written in C++, and loading them into TileLang."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator, Set
from pathlib import Path

from tlpool.adapter.speedups import layout_cache, z3_cache
from tlpool.nvcc import host

_INSTALLERS = {"z3_cache": z3_cache.install, "layout_cache": layout_cache.install}


@contextlib.contextmanager
def installed_after(scratch: Path, wanted: Set[str]) -> Iterator[None]:
    """Builds them while the block imports TileLang. Where that fails, lowering is merely slower."""
    builds = []
    for name in sorted(wanted & _INSTALLERS.keys()):
        library = scratch / f"{name}-{os.getpid()}.so"
        command = host.own_library(Path(__file__).with_name(f"{name}.cc"), library)
        with contextlib.suppress(OSError):
            builds.append((name, library, subprocess.Popen(command, stderr=subprocess.DEVNULL)))
    yield
    for name, library, build in builds:
        if build.wait() == 0:
            with contextlib.suppress(OSError):
                _INSTALLERS[name](ctypes.CDLL(str(library)))
