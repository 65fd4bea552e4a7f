"""What is true of the simulated card and not of its model, so that no profile holds it."""

import torch

from tlpool.adapter.simulated_gpu import invented

COUNT = 1


def cuda_version() -> int:
    """Of its driver, as CUDA's interfaces number it: the one that torch was built for."""
    major, minor = map(int, str(torch.version.cuda).split(".")[:2])
    invented.note("the driver's version")
    return major * 1000 + minor * 10


def uuid(index: int) -> str:
    """Plainly no real card's, so that what a program files under it is never used for one."""
    return f"GPU-00000000-0000-0000-0000-{index:012d}"
