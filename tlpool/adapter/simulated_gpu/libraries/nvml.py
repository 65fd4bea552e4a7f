"""NVML's answers, for pynvml and for the copies of it that other packages carry."""

from collections.abc import Callable
from typing import Any

from tlpool.adapter.simulated_gpu import device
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

_NOT_SUPPORTED = 3
_CLOCKS = {0: "clock_rate", 1: "clock_rate", 2: "memory_clock_rate"}  # by nvmlClockType_t
# These say where a card sits in its machine. Many real cards decline too, so programs expect it.
_OF_THE_MACHINE = (
    "nvmlDeviceGetCpuAffinity",
    "nvmlDeviceGetMemoryAffinity",
    "nvmlDeviceGetNumaNodeId",
    "nvmlDeviceGetGpuFabricInfo",
    "nvmlDeviceGetGpuFabricInfoV",
    "nvmlSystemGetConfComputeSettings",
    "nvmlSystemGetConfComputeState",
)


def library(profile: Profile) -> CLibrary:
    def figure(name: str) -> Any:
        return device.figure(profile, name, f"NVML's question about {name}")

    def capability(handle: int, major: int, minor: int) -> None:
        put_int(major, figure("major"))
        put_int(minor, figure("minor"))

    def memory(handle: int, out: int) -> None:
        total = figure("total_memory")
        put_sizes(out, total, total, 0)  # total, free, used

    def memory_v2(handle: int, out: int) -> None:
        total = figure("total_memory")
        put_sizes(out + 8, total, 0, total, 0)  # after the version: total, reserved, free, used

    def top_clock(handle: int, kind: int, out: int) -> None:
        put_int(out, figure(_CLOCKS.get(as_int(kind), "this clock")) // 1000)

    functions: dict[str, Callable[..., int | None]] = {
        "nvmlInit": lambda: None,
        "nvmlInitWithFlags": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlErrorString": text_function("not supported by a simulated GPU"),
        "nvmlDeviceGetCount": lambda out: put_int(out, card.COUNT),
        # A handle is the index plus one, since it must not be null.
        "nvmlDeviceGetHandleByIndex": lambda index, out: put_sizes(out, as_int(index) + 1),
        "nvmlDeviceGetHandleByUUID": lambda uuid, out: put_sizes(out, 1),
        "nvmlDeviceGetIndex": lambda handle, out: put_int(out, handle - 1),
        "nvmlDeviceGetUUID": lambda handle, out, room: put_text(out, room, card.uuid(handle - 1)),
        "nvmlDeviceGetName": lambda handle, out, room: put_text(out, room, figure("name")),
        "nvmlDeviceGetCudaComputeCapability": capability,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetMemoryInfo_v2": memory_v2,
        "nvmlDeviceGetMemoryBusWidth": lambda handle, out: put_int(out, figure("memory_bus_width")),
        "nvmlDeviceGetMaxClockInfo": top_clock,
        "nvmlDeviceGetComputeRunningProcesses": lambda handle, count: put_int(count, 0),
        **dict.fromkeys(_OF_THE_MACHINE, lambda: _NOT_SUPPORTED),
    }
    return CLibrary("libnvidia-ml", "nvml", functions, _NOT_SUPPORTED, is_driver=True)
