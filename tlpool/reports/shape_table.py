"""A sweep's winners as a Python module that a library can ship: `shape_lookup.py`, with its table filled."""

import inspect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tlpool.errors import SetupError, errors_named, log
from tlpool.jobs import DType, Job, Tensor
from tlpool.reports import files, shape_lookup
from tlpool.results import Tuned
from tlpool.tune.guide import kernel_name

_EMPTY = "TABLE: list[dict[str, Any]] = []"
_SIGNATURE = b"written by `tlpool tune --table`"


def check_destination(path: Path) -> None:
    if path.suffix != ".py":
        raise SetupError(f"The table {path} is a Python module, so it must end in .py.")
    files.check_writable("table", path)
    with errors_named(path):
        if path.exists() and (old := path.read_bytes()).strip() and _SIGNATURE not in old:
            raise SetupError(f"{path} exists, and is not a table that tlpool wrote. Give another name.")


def write(results: Sequence[Tuned], path: Path) -> None:
    names = {kernel_name(tuned.job) for tuned in results}
    uses = Counter(name.rpartition(":")[2] for name in names)
    rows = "".join(f"    {_row(tuned, uses)!a},\n" for tuned in results if tuned.config is not None)
    if not rows:
        return log.warning(f"{path} is not written, since no case has a winner.")
    with errors_named(path):
        path.write_text(inspect.getsource(shape_lookup).replace(_EMPTY, f"{_EMPTY[:-1]}\n{rows}]"))


def _row(tuned: Tuned, uses: Mapping[str, int]) -> dict[str, Any]:
    """`uses` counts the kernels that have each short name."""
    job, args, kwargs = tuned.job, [*tuned.job.args], {**tuned.job.kwargs}
    while isinstance(job.kernel, Job):  # a factory's arguments go first
        job = job.kernel
        args, kwargs = [*job.args, *args], {**job.kwargs, **kwargs}
    short = job._name().rpartition(":")[2]
    return {
        "kernel": short if uses[short] == 1 else job._name(),
        "gpu": tuned.gpu,
        "card": tuned.card,
        "args": _literal(args),
        "kwargs": _literal(kwargs),
        "config": _literal(tuned.config),
        "latency_ms": float(f"{tuned.latency_ms:.4g}"),
        "partial": tuned.partial,
    }


def _literal(value: Any) -> Any:
    if isinstance(value, Tensor):
        return [value.dtype, list(value.shape)]
    if isinstance(value, Mapping):
        return {name: _literal(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map(_literal, value))
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return value.name if isinstance(value, DType) else str(value)
