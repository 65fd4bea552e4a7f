"""The commands for a primed nvcc: one that has read a set of headers, and is forked for each batch.

A fork goes on reading where the headers ended, so it does what nvcc does with both in one file. Only the
preprocessor must run again, and it needs no more of the headers than their macros.
"""

from collections.abc import Sequence
from pathlib import Path

CHANNEL = "TLPOOL_PRIMED_CHANNEL"
# primed.cc knows the first two names.
HEADERS = "headers.cu"
KERNELS = "kernels.ii"
PTX = "kernels.ptx"


def build_library(output: Path) -> list[str]:
    source = Path(__file__).with_suffix(".cc")
    return ["g++", "-O1", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-o", str(output), str(source)]


def read_headers(front_flags: Sequence[str], headers: Path) -> list[str]:
    # The output is opened after the fork, by when each has a working folder of its own.
    return [*front_flags, "--ptx", "-o", f"/proc/self/cwd/{PTX}", str(headers)]


def list_macros(front_flags: Sequence[str], headers: Path, macros: Path) -> list[str]:
    return [*front_flags, "-E", "-Xcompiler", "-dM", "-o", str(macros), str(headers)]


def preprocess(front_flags: Sequence[str], macros: Path, source: Path) -> list[str]:
    given = dict(flag.lstrip("-").split("=", 1) for flag in front_flags[1:] if "=" in flag)
    language = ["-x", "c++", f"-std={given.get('std', 'c++17')}"]
    only_these_macros = ["-undef", "-nostdinc", "-w", "-imacros", str(macros)]
    output = source.with_name(KERNELS)
    return [given.get("ccbin", "g++"), "-E", *language, *only_these_macros, "-o", str(output), str(source)]
