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

unbuilt: dict[str, str] = {}  # why, for each that is wanted and not installed


@contextlib.contextmanager
def installed_after(scratch: Path, wanted: Set[str]) -> Iterator[None]:
    """Builds them while the block imports TileLang. Where that fails, lowering is merely slower."""
    builds = []
    for name in sorted(wanted & _INSTALLERS.keys()):
        library = scratch / f"{name}-{os.getpid()}.so"
        command = host.own_library(Path(__file__).with_name(f"{name}.cc"), library)
        with contextlib.suppress(OSError), library.with_suffix(".log").open("wb") as printed:
            builds.append((name, library, subprocess.Popen(command, stderr=printed)))
    yield
    for name, library, build in builds:
        try:
            if build.wait():
                unbuilt[name] = why_unbuilt(library.with_suffix(".log").read_text(errors="replace"))
            else:
                _INSTALLERS[name](ctypes.CDLL(str(library)))
        except OSError as error:
            unbuilt[name] = f"its library could not be loaded: {error}"


def why_unbuilt(printed: str) -> str:
    lines = printed.strip().splitlines() or ["no message"]
    return f"g++ could not build its library: {next((line for line in lines if 'error' in line), lines[-1])}"
