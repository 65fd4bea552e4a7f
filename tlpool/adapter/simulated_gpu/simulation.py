"""Turning the simulation on. Importing this file loads all of it, and changes nothing."""

from tlpool.adapter.simulated_gpu import custom_ops, eager, functions, generators, profiler, reading, runtime
from tlpool.adapter.simulated_gpu.libraries import (
    c_libraries,
    cuda_api,
    cuda_bindings,
    cute_kernels,
    distributed,
    ffi_kernels,
    host_functions,
    missing_driver,
    nvidia_smi,
    nvml,
    triton_driver,
    triton_kernels,
)
from tlpool.core.gpus import Profile

_installed: list[Profile] = []


def install(profile: Profile) -> None:
    """For the rest of the process's life. It needs torch, and leaves TileLang's part to `device`."""
    if _installed:
        return
    _installed.append(profile)
    eager.install()
    functions.install()
    reading.install()
    custom_ops.install()
    if profile.kind != "c":
        generators.install(profile)
        runtime.install(profile)
        profiler.install()
        distributed.install()
        ffi_kernels.install()
        triton_driver.install(profile)
        triton_kernels.install()
    if profile.kind == "cuda":
        c_libraries.install([nvml.library(profile), cuda_api.driver(profile), cuda_api.runtime(profile)])
        cuda_bindings.install(profile)
        cute_kernels.install()
        missing_driver.install()
        host_functions.install()
        nvidia_smi.install(profile)
