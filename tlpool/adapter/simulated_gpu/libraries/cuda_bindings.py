"""The answers of CUDA's driver and runtime through NVIDIA's Python bindings.

Calls that do work are left to fail as on any machine with no GPU: TileLang's NVRTC backend makes some.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from tlpool.adapter.simulated_gpu import device, imports
from tlpool.adapter.simulated_gpu.libraries import card, cuda_api
from tlpool.core.gpus import Profile

_QUESTION = re.compile(r"cu(da)?(DeviceGet|GetDevice|DeviceCan|Occupancy)\w*")
# The fields of cudaDeviceProp, by the names that profiles use.
_FIELDS = {
    "multiProcessorCount": "multi_processor_count",
    "totalGlobalMem": "total_memory",
    "l2CacheSize": "L2_cache_size",
    "persistingL2CacheMaxSize": "max_persisting_l2_cache_size",
    "sharedMemPerBlock": "shared_memory_per_block",
    "sharedMemPerBlockOptin": "shared_memory_per_block_optin",
    "sharedMemPerMultiprocessor": "shared_memory_per_multiprocessor",
    "maxThreadsPerBlock": "max_threads_per_block",
    "maxThreadsPerMultiProcessor": "max_threads_per_multi_processor",
    "regsPerBlock": "max_registers_per_block",
    "regsPerMultiprocessor": "regs_per_multiprocessor",
    "warpSize": "warp_size",
    "integrated": "is_integrated",
    "isMultiGpuBoard": "is_multi_gpu_board",
    "memoryBusWidth": "memory_bus_width",
}


class _DeviceProp:
    def __init__(self, profile: Profile) -> None:
        self._profile = profile

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = cuda_api.figure(self._profile, _FIELDS.get(name, name))
        return value.encode() if isinstance(value, str) else value


def install(profile: Profile) -> None:
    figure = functools.partial(cuda_api.figure, profile)

    def attribute(attrib: Any = None, *_: Any, attr: Any = None, **__: Any) -> tuple[Any, ...]:
        return (device.attribute(profile, int(attr if attrib is None else attrib)),)

    def answer_driver(module: Any) -> None:
        answers: dict[str, Callable[..., tuple[Any, ...]]] = {
            **dict.fromkeys(cuda_api.DRIVER_COMMANDS, lambda *_, **__: ()),
            "cuDriverGetVersion": lambda: (card.cuda_version(),),
            "cuDeviceGetCount": lambda: (card.COUNT,),
            "cuDeviceGet": lambda ordinal: (module.CUdevice(ordinal),),
            "cuCtxGetDevice": lambda: (module.CUdevice(0),),
            "cuDeviceGetName": lambda length, dev: (figure("name").encode().ljust(length, b"\0")[:length],),
            "cuDeviceGetAttribute": attribute,
            "cuDeviceTotalMem": lambda dev: (figure("total_memory"),),
            "cuMemGetInfo": lambda: (figure("total_memory"),) * 2,
        }
        _answer(module, module.CUresult.CUDA_SUCCESS, answers)

    def answer_runtime(module: Any) -> None:
        answers: dict[str, Callable[..., tuple[Any, ...]]] = {
            **dict.fromkeys(cuda_api.RUNTIME_COMMANDS, lambda *_, **__: ()),
            "cudaDriverGetVersion": lambda: (card.cuda_version(),),
            "cudaRuntimeGetVersion": lambda: (card.cuda_version(),),
            "cudaGetDeviceCount": lambda: (card.COUNT,),
            "cudaGetDevice": lambda: (0,),
            "cudaGetDeviceProperties": lambda device: (_DeviceProp(profile),),
            "cudaDeviceGetAttribute": attribute,
            "cudaMemGetInfo": lambda: (figure("total_memory"),) * 2,
        }
        _answer(module, module.cudaError_t.cudaSuccess, answers)

    imports.after_import("cuda.bindings.driver", answer_driver)
    imports.after_import("cuda.bindings.runtime", answer_runtime)


def _answer(module: Any, success: Any, answers: Mapping[str, Callable[..., tuple[Any, ...]]]) -> None:
    def succeed(answer: Callable[..., tuple[Any, ...]], *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return (success, *answer(*args, **kwargs))

    for name, value in list(vars(module).items()):
        if name in answers:
            setattr(module, name, functools.partial(succeed, answers[name]))
        elif _QUESTION.fullmatch(name) and not isinstance(value, type):
            setattr(module, name, device.needs_a_card(f"{name}()"))
