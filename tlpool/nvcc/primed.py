"""The commands for a primed nvcc: one that has read a set of headers, and is forked for each batch.

A fork goes on reading where the headers ended, so it does what nvcc does with both in one file. Only the
preprocessor must run again, and it needs no more of the headers than their macros.
"""

from collections.abc import Sequence
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".cc")
CHANNEL = "TLPOOL_PRIMED_CHANNEL"
AHEAD = "TLPOOL_PRIMED_AHEAD"  # the next fork copies its memory while it waits, which doubles that
# primed.cc knows these names.
HEADERS = "headers.cu"
HEADERS_FOR_MACROS = "macros.cu"
MACROS = "macros.h"
KERNELS = "kernels.ii"
# Opened after the fork, in its own working folder. An nvcc that is not stopped finds no such subfolder.
PTX = "tlpool-batch-output/kernels.ptx"


def read_headers(front_flags: Sequence[str], headers: Path) -> list[str]:
    return [*front_flags, "--ptx", "-o", f"/proc/self/cwd/{PTX}", str(headers)]


def list_macros(front_flags: Sequence[str], headers: Path) -> list[str]:
    """Fails, once it has left MACROS in TMPDIR. `nvcc -E` would omit the macros of sm_90a's "a"."""
    return read_headers([*front_flags, "-Xcompiler", "-dM"], headers)


def preprocess(front_flags: Sequence[str], macros: Path, source: Path) -> list[str]:
    given = dict(flag.lstrip("-").split("=", 1) for flag in front_flags if flag[:1] == "-" and "=" in flag)
    language = ["-x", "c++", f"-std={given.get('std', 'c++17')}"]
    only_these_macros = ["-undef", "-nostdinc", "-w", "-imacros", str(macros)]
    output = source.with_name(KERNELS)
    return [given.get("ccbin", "g++"), "-E", *language, *only_these_macros, "-o", str(output), str(source)]
