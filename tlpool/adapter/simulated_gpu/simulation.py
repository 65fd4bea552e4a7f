"""Turning the simulation on. Importing this file loads all of it, and changes nothing."""

from tlpool.adapter.simulated_gpu import custom_ops, eager, functions, generators, reading, runtime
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
