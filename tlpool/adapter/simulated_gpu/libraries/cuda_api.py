"""The answers of CUDA's driver and runtime, for a program that loads them with ctypes."""

from collections.abc import Callable
from typing import Any

from tlpool.adapter.simulated_gpu import device, invented
from tlpool.adapter.simulated_gpu.libraries import card
from tlpool.adapter.simulated_gpu.libraries.c_libraries import (
    CLibrary,
    as_int,
    put_int,
    put_sizes,
    put_text,
    text_function,
)
from tlpool.core.gpus import Profile

_NOT_SUPPORTED = 801  # in both
_error = text_function("operation not supported by a simulated GPU")
# Calls that succeed and return nothing else.
DRIVER_COMMANDS = ("cuInit", "cuCtxSynchronize", "cuStreamSynchronize", "cuProfilerStart", "cuProfilerStop")
RUNTIME_COMMANDS = (
    "cudaSetDevice",
    "cudaDeviceSynchronize",
    "cudaStreamSynchronize",
    "cudaDeviceSetLimit",
    "cudaGetLastError",
    "cudaPeekAtLastError",
    "cudaProfilerStart",
    "cudaProfilerStop",
)


def figure(profile: Profile, name: str) -> Any:
    return device.figure(profile, name, f"CUDA's question about {name}")


def driver(profile: Profile) -> CLibrary:
    def capability(major: int, minor: int) -> None:
        put_int(major, figure(profile, "major"))
        put_int(minor, figure(profile, "minor"))

    functions: dict[str, Callable[..., int | None]] = {
        **dict.fromkeys(DRIVER_COMMANDS, lambda: None),
        **dict.fromkeys(("cuGetErrorString", "cuGetErrorName"), lambda status, out: put_sizes(out, _error())),
        "cuDriverGetVersion": lambda out: put_int(out, card.cuda_version()),
        "cuDeviceGetCount": lambda out: put_int(out, card.COUNT),
        "cuDeviceGet": lambda out, index: put_int(out, as_int(index)),
        "cuCtxGetCurrent": _no_context,
        "cuCtxGetDevice": lambda out: put_int(out, 0),
        "cuDeviceGetName": lambda out, room: put_text(out, room, figure(profile, "name")),
        "cuDeviceGetAttribute": lambda out, number: put_int(out, device.attribute(profile, as_int(number))),
        "cuDeviceComputeCapability": capability,
        "cuDeviceTotalMem": lambda out: put_sizes(out, figure(profile, "total_memory")),
        "cuMemGetInfo": _memory(profile),
    }
    return CLibrary("libcuda", "cu", functions, _NOT_SUPPORTED, is_driver=True)


def runtime(profile: Profile) -> CLibrary:
    functions: dict[str, Callable[..., int | None]] = {
        **dict.fromkeys(RUNTIME_COMMANDS, lambda: None),
        "cudaGetErrorString": _error,
        "cudaGetErrorName": text_function("cudaErrorNotSupported"),
        "cudaDriverGetVersion": lambda out: put_int(out, card.cuda_version()),
        "cudaRuntimeGetVersion": lambda out: put_int(out, card.cuda_version()),
        "cudaGetDeviceCount": lambda out: put_int(out, card.COUNT),
        "cudaGetDevice": lambda out: put_int(out, 0),
        "cudaDeviceGetAttribute": lambda out, number: put_int(out, device.attribute(profile, as_int(number))),
        "cudaMemGetInfo": _memory(profile),
    }
    # torch loads the runtime by ctypes so that its own libraries can link to it.
    return CLibrary("libcudart", "cuda", functions, _NOT_SUPPORTED, is_driver=False)


def _no_context() -> int:
    """Programs ask this first when they try whether the driver can map memory, and then use torch's."""
    invented.note("the driver's features")
    return _NOT_SUPPORTED


def _memory(profile: Profile) -> Callable[[int, int], None]:
    def answer(free: int, total: int) -> None:
        for address in (free, total):
            put_sizes(address, figure(profile, "total_memory"))

    return answer
