"""Compile TileLang kernels ahead of time, for any GPU type, into TileLang's own cache.

PYTEST_DONT_REWRITE: in a rehearsal this package is imported before pytest starts, and pytest would warn.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tlpool.adapter.user_code.deferred import jit
    from tlpool.errors import JobsFailed, SetupError
    from tlpool.intercept.enabling import enable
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
    "enable",
    "grid",
    "jit",
    "record",
]

# Names load on first use, so that `--help` and the workers import only what they need.
_HOMES = (
    "errors",
    "adapter.user_code.deferred",
    "jobs",
    "results",
    "intercept.enabling",
    "intercept.recorder",
    "pool",
)


def __getattr__(name: str) -> Any:
    if name in __all__:
        for home in _HOMES:
            if found := getattr(import_module(f"tlpool.{home}"), name, None):
                return found
    raise AttributeError(f"module 'tlpool' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


class _ReleasedPaths:
    """Imports the modules that an earlier release's pickled results name. Each has just that one name."""

    MOVED = {  # noqa: RUF012
        "tlpool.request": ("Param", "tlpool.results", "Param"),
        "tlpool.ledger": ("_load", "tlpool.dispatch.job_state", "_load"),
        "tlpool.cache.patience": ("Patience", "tlpool.core.retry", "CacheRetry"),
    }

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self.MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        old, home, new = self.MOVED[module.__name__]
        setattr(module, old, getattr(import_module(home), new))


sys.meta_path.append(_ReleasedPaths())
