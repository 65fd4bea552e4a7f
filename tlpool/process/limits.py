"""The limits and switches that a user may set in the caller's environment. A cluster's nodes get them."""

import math
import os

from tlpool.errors import SetupError
from tlpool.process import capacity

JOB_MEMORY = "TLPOOL_JOB_MEMORY_GIB"
SILENCE = "TLPOOL_SILENCE_SECONDS"
IDLE = "TLPOOL_SERVER_IDLE_SECONDS"
SPEEDUPS_OFF = "TLPOOL_SPEEDUPS_OFF"
SPEEDUPS = ("ast_cache", "z3_cache", "layout_cache", "pooled_nvcc", "primed_nvcc", "host_link")
_LEAST_JOB_MEMORY = 4 << 30


def job_memory() -> float:
    """In bytes. By default, half of this node's, or all of a small one's."""
    gib, total = _number(JOB_MEMORY), capacity.memory().total
    return gib * (1 << 30) if gib else max(total / 2, min(total, _LEAST_JOB_MEMORY))


def silence_seconds() -> float:
    """How long a worker, or its node, may say nothing before it counts as frozen."""
    return _number(SILENCE) or 60.0


def idle_seconds() -> float:
    """How long the server outlives its last client."""
    return _number(IDLE) or 900.0


def remote_seconds() -> float:
    """How long a job may wait for the remote."""
    return _number("TLPOOL_REMOTE_SECONDS") or 5.0


def checked_timeout(timeout: float) -> float:
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise SetupError(f"The timeout must be a positive number of seconds, not {timeout!r}.")
    return float(timeout)


def speedups_off() -> set[str]:
    names = {name.strip().lower() for name in os.environ.get(SPEEDUPS_OFF, "").split(",")} - {""}
    for name in sorted(names - {"all", *SPEEDUPS}):
        raise SetupError(f"{SPEEDUPS_OFF} names {name!r}. Choose from {', '.join(SPEEDUPS)} and all.")
    return set(SPEEDUPS) if "all" in names else names


def settings() -> dict[str, str]:
    """Raises SetupError for a bad one."""
    numbers = {name: os.environ[name] for name in (JOB_MEMORY, SILENCE) if _number(name)}
    return numbers | {SPEEDUPS_OFF: ",".join(sorted(speedups_off()))}


def _number(name: str) -> float | None:
    if not (text := os.environ.get(name, "").strip()):
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number <= 1e6:
        raise SetupError(f"{name} must be a number above 0 and up to 1000000, such as 8, not {text!r}.")
    return number
