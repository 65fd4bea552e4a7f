"""Reading a profile off this machine's GPU."""

import ctypes

import tilelang  # noqa: F401  (for its targets)
import torch

from tlpool.adapter.simulated_gpu.device import ATTRIBUTES, PROPERTIES, resolve_target
from tlpool.core import gpus
from tlpool.errors import SetupError


def dump() -> gpus.Profile:
    if not torch.cuda.is_available():
        raise SetupError("torch sees no GPU here. Run this on a machine with the card.")
    card = torch.cuda.get_device_properties(0)
    target = resolve_target("auto")
    cuda = target.kind.name == "cuda"
    names = [name for name in PROPERTIES if hasattr(card, name) and not (cuda and name == "gcnArchName")]
    known = gpus.find(card.name)
    return gpus.Profile(
        version=gpus.FORMAT_VERSION,
        name=known.name if known else card.name,
        arch=str(target.attrs["arch" if cuda else "mcpu"]),
        aliases=known.aliases if known else (),
        labels=known.labels if known else gpus.ray_labels(card.name),
        source=f"`tlpool gpus --dump` on a real card, with torch {torch.__version__}.",
        properties={name: getattr(card, name) for name in names},
        attributes={name: _attribute(number) for number, name in ATTRIBUTES.items()} if cuda else {},
    )


def _attribute(number: int) -> int:
    # The driver numbers attributes as the runtime does, and is there when libcudart.so is not.
    driver, value = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if status := driver.cuInit(0) or driver.cuDeviceGetAttribute(ctypes.byref(value), number, 0):
        raise SetupError(f"The CUDA driver gave error {status} for device attribute {number}.")
    return value.value
