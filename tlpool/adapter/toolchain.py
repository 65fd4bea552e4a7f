"""Which TileLang and which nvcc this machine would use, found without importing TileLang."""

import importlib.metadata
import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec

from tlpool.adapter import environment, upstream
from tlpool.adapter.releases import known
from tlpool.core import debug_log
from tlpool.core.gpus import Profile
from tlpool.core.request import Request
from tlpool.errors import SetupError

NVCC_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "PATH")


class Toolchain(msgspec.Struct, frozen=True):
    tilelang: str | None
    nvcc: str | None
    machine: str
    glibc: str

    def glibc_numbers(self) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", self.glibc)]

    def mismatch(self, reference: "Toolchain", cuda: bool) -> str | None:
        """Why a machine with `reference` could not use what this one builds."""
        for part in ("tilelang", "nvcc", "machine") if cuda else ("tilelang", "machine"):
            mine, theirs = getattr(self, part), getattr(reference, part)
            if mine is None:
                return f"it has no {part}"
            if theirs is not None and mine != theirs:
                return f"its {part} is {mine}, not {theirs}, which gives other keys"
        if self.glibc_numbers() > reference.glibc_numbers():
            return f"its glibc {self.glibc} is newer than {reference.glibc}, so its libraries may not load"
        return None

    def would_ask(self, request: Request) -> Request:
        """The request as a program on this machine would make it, but for the key, which is not known."""
        if self.tilelang is None:
            return request
        stamp = dict(request.toolchain)
        if self.nvcc and "nvcc" in stamp:
            stamp["nvcc"] = self.nvcc
        entry = entry_path(self.tilelang, self.machine, request.key)
        return msgspec.structs.replace(request, entry=entry, toolchain=stamp)


def entry_path(version: str, machine: str, key: str) -> str:
    """Where that TileLang keeps a kernel, relative to a cache root."""
    return f"{folder_name(version)}/linux-{machine}/kernels/{key}"


def folder_name(version: str) -> str:
    public, _, local = version.partition("+")
    return "_".join([public, *re.findall(r"[^\W_]+", local)])


def describe() -> Toolchain:
    return Toolchain(version_of("tilelang"), nvcc_version(), platform.machine(), platform.libc_ver()[1])


def log() -> None:
    if debug_log.is_on(logging.INFO):
        here = describe()
        debug_log.info(
            "toolchain: TileLang %s in %s, nvcc %s at %s, torch %s, Python %s at %s, %s, glibc %s",
            *(here.tilelang, known.package_folder(), here.nvcc, find_nvcc(), version_of("torch")),
            *(platform.python_version(), sys.executable, here.machine, here.glibc),
        )


def require(profile: Profile) -> None:
    """Refuse at once a GPU type that this machine has no compiler for."""
    if (version := version_of("tilelang")) is None:
        raise SetupError("TileLang is not installed. Run `pip install tilelang`.")
    upstream.admit(version, environment.setting(environment.CACHE_DIR))
    require_nvcc(profile)
    if not any(map(shutil.which, (os.environ.get("CXX", "g++"), "clang++", "c++"))):
        raise SetupError("TileLang needs a C++ compiler, and none was found. Install g++.")


def require_nvcc(profile: Profile) -> None:
    if profile.kind == "cuda" and find_nvcc() is None:
        raise SetupError(
            f"Building for {profile.name} needs nvcc, and none was found. "
            "Run `pip install 'cuda-toolkit[nvcc,cccl]'`, or set CUDA_HOME to a CUDA toolkit."
        )


def find_nvcc() -> Path | None:
    """Follows TileLang's order: CUDA_HOME, PATH, pip's package, the usual folder."""
    nvcc = Path("/usr/local/cuda/bin/nvcc")
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        nvcc = Path(home, "bin", "nvcc")
    elif found := shutil.which("nvcc"):
        nvcc = Path(found)
    elif version_of("nvidia-cuda-nvcc"):
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
        nvcc = next((Path(file.locate()) for file in files if file.name == "nvcc"), nvcc)
    return nvcc if nvcc.is_file() else None


def has_hipcc() -> bool:
    """Looks where TileLang does."""
    homes = filter(None, (os.environ.get("ROCM_PATH"), "/opt/rocm"))
    return bool(shutil.which("hipcc")) or any(Path(home, "bin", "hipcc").exists() for home in homes)


def optional_compilers() -> dict[str, str]:
    """The packages whose version is in the keys of one backend only."""
    found = {name: version_of(name) for name in ("nvidia-cuda-nvrtc", "nvidia-cutlass-dsl")}
    if nvrtc := found["nvidia-cuda-nvrtc"]:  # keyed without its patch number
        found["nvidia-cuda-nvrtc"] = ".".join(nvrtc.split(".")[:2])
    return {name: version for name, version in found.items() if version}


def nvcc_version() -> str | None:
    if (nvcc := find_nvcc()) is None:
        return None
    try:
        banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return found[1] if (found := re.search(r"\bV(\d+\.\d+\.\d+)", banner)) else None


def version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
