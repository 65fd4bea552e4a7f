"""Repeating a saved failure in this process."""

import os
import secrets
import tempfile
from collections.abc import Callable
from pathlib import Path

from tlpool.adapter import environment, toolchain
from tlpool.cache.failures import SavedFailure
from tlpool.core.messages import Code
from tlpool.core.recording import Recorded
from tlpool.dispatch.calls import Packer
from tlpool.dispatch.repro import PYTHON
from tlpool.errors import SetupError, errors_named, log
from tlpool.jobs import Job
from tlpool.process import scratch
from tlpool.worker.foreground import Foreground


def require_repeatable(failure: SavedFailure) -> None:
    os.environ.pop(environment.CACHE_DIR, None)  # a scratch cache takes its place
    toolchain.require(failure.call.environment.profile)
    if failure.python != PYTHON and b"marshal" in failure.call.payload:
        raise SetupError(f"The job holds code of Python {failure.python}, and this is Python {PYTHON}.")
    if (here := toolchain.version_of("tilelang")) != failure.tilelang and failure.tilelang:
        log.warning(f"The job failed with TileLang {failure.tilelang}, and this is TileLang {here}.")
    if lacking := [name for name in failure.withheld if name not in os.environ]:
        log.warning(
            "The job had variables that were not saved, since they may hold credentials: "
            f"{', '.join(lacking)}. Set them as they were, or it may do something else."
        )
    toolchain.log()


def folder_for_sources(named: Path | None) -> Path:
    """One that was not named is made only for its first source, since a crash could not remove it."""
    if named is None:
        return Path(tempfile.gettempdir(), f"tlpool-repro-{secrets.token_hex(4)}")
    with errors_named(named):
        named.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=named).close()
    return named.absolute()


def repeat(failure: SavedFailure, kept: Path, say: Callable[[str], None]) -> list[str]:
    """Returns the keys of the kernels that were built, and raises whatever the job or TileLang raises."""
    folder, lock = scratch.new_scratch()  # after a crash, the next worker clears it
    with lock, scratch.owning(folder):
        foreground = Foreground(failure, folder, kept, say)
        foreground.start()
        if failure.recorded:
            foreground.build_recorded(_headers(failure))
        else:
            foreground.run_job()
    return foreground.built


def _headers(failure: SavedFailure) -> Code | None:
    """Those that the recording carries, if this machine lacks any."""
    assert failure.recorded is not None
    return Packer(failure.recorded.gpu).pack(Job(Recorded(Path(), failure.recorded)))[1]
