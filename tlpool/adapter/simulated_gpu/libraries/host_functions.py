"""Other libraries' native functions that reach the driver without being given a tensor on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tlpool.adapter.simulated_gpu import imports, tensors


def install() -> None:
    imports.after_import("vllm.utils.torch_utils", _map_host_memory)
    for name in ("deep_gemm", "vllm.third_party.deep_gemm"):
        imports.after_import(name, _keep_settings)


def _map_host_memory(module: Any) -> None:
    def view(cpu_tensor: Any) -> Any:
        mapped = torch.empty_like(cpu_tensor, device="cuda")
        tensors.forget(mapped)  # the host may write it at any time
        return mapped

    module.get_accelerator_view_from_cpu_tensor = view


def _keep_settings(deep_gemm: Any) -> None:
    """DeepGEMM keeps them in an object that opens the device."""
    settings: dict[str, Any] = {}
    getters: dict[str, Callable[[], Any]] = {
        "num_sms": lambda: (
            settings.get("num_sms") or torch.cuda.get_device_properties().multi_processor_count
        ),
        "pdl": lambda: settings.get("pdl", False),
    }
    for name, getter in getters.items():
        setattr(deep_gemm, f"get_{name}", getter)
        setattr(deep_gemm, f"set_{name}", functools.partial(settings.__setitem__, name))
