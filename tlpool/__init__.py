"""Compile TileLang kernels ahead of time, for any GPU type, into TileLang's own cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tlpool.adapter.user_code.deferred import jit
    from tlpool.errors import JobsFailed, SetupError
    from tlpool.intercept.recorder import record
    from tlpool.jobs import Job, Tensor, grid
    from tlpool.pool import Pool
    from tlpool.results import Artifact, Report, Result, Status, Trial, Tuned

__version__ = "0.1.0"
__all__ = [
    "Artifact",
    "Job",
    "JobsFailed",
    "Pool",
    "Report",
    "Result",
    "SetupError",
    "Status",
    "Tensor",
    "Trial",
    "Tuned",
    "grid",
    "jit",
    "record",
]

# Names load on first use, so that `--help` and the workers import only what they need.
_HOMES = ("errors", "adapter.user_code.deferred", "jobs", "results", "intercept.recorder", "pool")


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"tlpool.{home}"), name, None):
                return found
    raise AttributeError(f"module 'tlpool' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
