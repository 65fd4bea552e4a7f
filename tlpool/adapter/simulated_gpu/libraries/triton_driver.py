"""Triton's answers about the device. Its own drivers stay, without the native half that needs a card."""

import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch

from tlpool.adapter.simulated_gpu import device, imports
from tlpool.core.gpus import Profile

# Triton's names for device properties, and the profile's.
_PROPERTIES = {
    "max_shared_mem": "shared_memory_per_block_optin",
    "max_num_regs": "max_registers_per_block",
    "multiprocessor_count": "multi_processor_count",
    "warpSize": "warp_size",
    "sm_clock_rate": "clock_rate",
    "mem_clock_rate": "memory_clock_rate",
    "mem_bus_width": "memory_bus_width",
}
_ON_AMD = {
    "max_shared_mem": "shared_memory_per_block",
    "arch": "gcnArchName",
    "max_threads_per_sm": "max_threads_per_multi_processor",
}


class _TritonProperties(Mapping[str, Any]):
    """A figure that the profile lacks is refused only when it is read."""

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self._names = _PROPERTIES | _ON_AMD if profile.kind == "hip" else _PROPERTIES

    def __getitem__(self, name: str) -> Any:
        return device.figure(self._profile, self._names[name], f"Triton's device property {name}")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _DriverUtils:
    def __init__(self, profile: Profile) -> None:
        self._properties = _TritonProperties(profile)

    def get_device_properties(self, index: int) -> Mapping[str, Any]:
        return self._properties

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        device.refuse(
            f"Triton's driver.utils.{name} needs a real GPU, and this code runs with only a profile."
        )


def install(profile: Profile) -> None:
    imports.after_import("triton", functools.partial(_answer, profile))


def _answer(profile: Profile, *_: Any) -> None:
    def init(driver: Any) -> None:
        driver.utils = _DriverUtils(profile)
        # Looked up at each call: the process may answer for torch later than for Triton.
        driver.get_device_capability = lambda index=None: torch.cuda.get_device_capability(index)
        driver.get_current_device = lambda: torch.cuda.current_device()
        driver.set_current_device = lambda index: torch.cuda.set_device(index)
        driver.get_current_stream = lambda index=None: torch.cuda.current_stream(index).cuda_stream

    wanted = "nvidia" if profile.kind == "cuda" else "amd"
    for name, backend in sys.modules["triton.backends"].backends.items():
        if name in ("nvidia", "amd"):
            backend.driver.is_active = staticmethod(functools.partial(bool, name == wanted))
            backend.driver.__init__ = init
