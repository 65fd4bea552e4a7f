"""Which speed-ups may run. Each needs the files of TileLang that it relies on to be as they were read.

Nothing here imports TileLang, so a worker and `tlpool doctor` come to the same answer.
"""

import contextlib
import functools
import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from tlpool.adapter import toolchain
from tlpool.adapter.releases import known
from tlpool.process import limits

_TVM = "3rdparty/tvm"
_HEADERS = "src/tl_templates/cuda/**/*.*h"
# Globs in TileLang's package, which holds the source of its libraries too.
RELIES_ON = {
    "ast_cache": ("language/eager/ast.py", "language/eager/utils.py", "language/eager/builder.py"),
    "z3_cache": (f"{_TVM}/src/target/z3/z3_prover_on.cc",),
    "layout_cache": ("src/layout/layout.*", "src/op/parallel.cc", "src/transform/**/layout_inference.cc"),
    "pooled_nvcc": (
        *("contrib/nvcc.py", "cuda/backend.py", "engine/lower.py", "cache/*.py", _HEADERS),
        *(f"{_TVM}/python/tvm/contrib/cc.py", f"{_TVM}/src/target/codegen.cc"),
    ),
    "primed_nvcc": ("contrib/nvcc.py", _HEADERS),
    "host_link": ("src/backend/common/codegen/codegen_c_host.cc", f"{_TVM}/python/tvm/contrib/cc.py"),
}
# In the order of RELIES_ON.
DIGESTS = {
    "0.1.12": "3c2c34b801d9 338d82719ef5 5528906f266c 867a33e81c90 da5c4438ac2f f5865182d6de",
    "0.1.13": "7971bc859732 cfd44b91db90 f832b15b47b4 335bf67c5a5d 85bb46ef51ed f5865182d6de",
    "0.1.14": "987b6f7a7a8c 7fa774cbf4e2 4ffb9f116c2d 1672b699b6fb e2f3a4a79490 1571bf4b2e2f",
    "0.1.15": "6f2987417294 7fa774cbf4e2 e2d3381594c6 a4efd59f38d5 275b4db29039 1571bf4b2e2f",
    "0.1.16": "22f22c198611 16b5c7357d2a 09c421afb729 3008cbff51f5 d0fd4185553d 31788f2276c4",
}
_PART_OF_POOLING = ("primed_nvcc", "host_link")
_BUILT_WITH_GXX = ("z3_cache", "layout_cache", "primed_nvcc")


def digest(name: str, folder: Path) -> str:
    total = hashlib.sha256()
    for pattern in RELIES_ON[name]:
        for file in sorted(folder.glob(pattern)):
            with contextlib.suppress(OSError):  # the digest then differs
                total.update(file.read_bytes())
    return total.hexdigest()[:12]


def obstacles() -> dict[str, str]:
    """Why each speed-up that cannot run on this machine cannot."""
    version, folder = toolchain.version_of("tilelang"), known.package_folder()
    if version is None or folder is None:
        return dict.fromkeys(RELIES_ON, "TileLang is not installed")
    if (release := known.release(version)) is None:
        return dict.fromkeys(RELIES_ON, f"tlpool does not know TileLang {version}")
    found = {}
    for name, expected in zip(RELIES_ON, DIGESTS[release].split(), strict=True):
        if digest(name, folder) != expected:
            found[name] = f"{' or '.join(RELIES_ON[name])} differs from TileLang {release}'s"
        elif name in _BUILT_WITH_GXX and not shutil.which("g++"):
            found[name] = "it needs g++"
    return found


def why_off(of_the_machine: Mapping[str, str]) -> dict[str, str | None]:
    """Every speed-up, with None if it is on, given a machine's obstacles and this process's switch."""
    switched = dict.fromkeys(limits.speedups_off(), f"{limits.SPEEDUPS_OFF} turns it off")
    reasons = {**of_the_machine, **switched}
    if "pooled_nvcc" in reasons:
        reasons = dict.fromkeys(_PART_OF_POOLING, "it needs pooled_nvcc") | reasons
    return {name: reasons.get(name) for name in limits.SPEEDUPS}


def describe(version: str, of_the_machine: Mapping[str, str]) -> tuple[str, ...]:
    mode = "a known release" if known.release(version) else "an unknown release, so in plain mode"
    states = (
        f"{name}: {f'off, since {why}' if why else 'on'}" for name, why in why_off(of_the_machine).items()
    )
    return f"TileLang {version}: {mode}", *states


@functools.cache
def on() -> frozenset[str]:
    """In a worker's processes, whose TileLang never changes."""
    return frozenset(name for name, reason in why_off(obstacles()).items() if reason is None)
