"""Sweep files: reading, checking, and expanding them into jobs."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from tlpool.core.gpus import Profile, resolve
from tlpool.core.measurement import PASS_CONFIGS, Candidate
from tlpool.core.toml_files import MAX_DEPTH, nests_deeper, read_toml
from tlpool.errors import SetupError, log, nearest
from tlpool.jobs import MAX_JOBS, DType, Job, Tensor, check_count, combinations
from tlpool.sources import quantities
from tlpool.sources.constraints import Constraint
from tlpool.sources.sweep_kernel import SweepKernel, Table, review_exclusions

FORMAT_VERSION = 1
MAX_KEYWORDS = 50_000_000  # each job has a copy of its own


class _Arguments(msgspec.Struct):
    args: list[Any] = []
    kwargs: Table = {}


class _KernelTable(_Arguments, kw_only=True):
    name: str
    cases: list[Table] | Table = {}
    grid: Table = {}
    configs: list[Table] | None = None
    exclude: list[Table] = []
    constraints: str | list[str] = []
    hints: str | list[Table] = []
    trials: int | None = None
    factory: Table | None = None
    reference: str | None = None
    inputs: str | None = None
    rtol: float | None = None
    atol: float | None = None
    out_idx: int | list[int] | None = None
    pass_configs: Table | None = None
    compile_flags: str | list[str] | None = None
    execution_backend: str | None = None


class _SweepTable(msgspec.Struct):
    gpus: str | list[str] = []
    timeout: float | None = None
    trials: int | None = None
    budget: float | str | None = None
    seed: int = 0
    kernel: list[Table] = []
    version: int = FORMAT_VERSION


_Schema = TypeVar("_Schema", bound=msgspec.Struct)


@dataclass(frozen=True)
class Sweep:
    path: Path
    gpus: tuple[str, ...]
    timeout: float | None
    kernels: tuple[SweepKernel, ...]
    budget: float | None = None
    seed: int = 0

    def profiles(self) -> list[Profile]:
        try:
            return [resolve(name, self.path.parent) for name in self.gpus]
        except SetupError as error:
            raise SetupError(f"{self.path}: {error}") from None

    def size(self) -> int:
        return sum(kernel.size() for kernel in self.kernels)

    def jobs(self) -> list[Job]:
        return [
            Candidate.of(case, point)
            if PASS_CONFIGS in point
            else replace(case, kwargs={**case.kwargs, **point})
            for kernel in self.kernels
            for case in kernel.cases
            for point in kernel.space(case)
        ]


def read(path: Path, sampled: Literal["never", "if it says so", "always"] = "never") -> Sweep:
    """A space that is to be `sampled` by a guided search may be of any size."""
    if re.search(r"\.py(:[\w.]+)?$", path.name, re.I):
        name = str(path) if ":" in path.name else f"{path}:my_kernel"
        raise SetupError(
            f"{path} is Python, and not a sweep file. To warm or check a program, give `-- python {path}`. "
            "Otherwise give a .toml file that names the kernel, such as:\n"
            f'  [[kernel]]\n  name = "{name}"\n  args = [1024, 1024]'
        )
    document = read_toml(path)
    if "arch" in document and "kernel" not in document:
        raise SetupError(f"{path} is a GPU profile, and not a sweep file. Put -g before it.")
    where = f"{path}"
    try:
        _check_version(document)
        top = _checked(document, _SweepTable)
        if not top.kernel:
            raise SetupError("no jobs: there is no [[kernel]] table.")
        if top.timeout is not None and not top.timeout > 0:
            raise SetupError(f"timeout must be a positive number of seconds, not {top.timeout}.")
        budget = None if top.budget is None else quantities.seconds(top.budget)
        quantities.check_trials(top.trials)
        kernels, jobs, keywords, values = [], 0, 0, 0
        for number, table in enumerate(top.kernel, 1):
            where = f"{path}, [[kernel]] {number}"
            checked = _checked(table, _KernelTable)
            quantities.check_trials(checked.trials)
            checked.trials = checked.trials or top.trials
            is_sampled = sampled == "always" or (sampled != "never" and bool(checked.trials or budget))
            cases, grid = _case_axes(checked.cases), _axes(checked.grid)
            count, width = _count(checked, cases, {} if is_sampled else grid)
            if (keywords := keywords + count * width) > MAX_KEYWORDS:
                raise SetupError(f"the jobs have more than {MAX_KEYWORDS:,} keyword arguments in all.")
            if (values := values + sum(map(len, grid.values())) * is_sampled) > MAX_JOBS:
                raise SetupError(f"the grids have more than {MAX_JOBS:,} values in all.")
            check_count(jobs := jobs + count)
            listed = checked.cases if isinstance(checked.cases, list) else combinations(cases)
            kernel = _kernel(checked, listed, grid, os.path.abspath(path.parent))
            kernels.append(replace(kernel, is_sampled=is_sampled))
    except SetupError as error:
        raise SetupError(f"{where}: {error}") from None
    review_exclusions(path, kernels)
    names = (top.gpus,) if isinstance(top.gpus, str) else tuple(top.gpus)
    return Sweep(path, names, top.timeout, tuple(kernels), budget, top.seed)


def _check_version(document: Table) -> None:
    """Before the other keys, which a newer format may have added."""
    version = next((value for key, value in document.items() if key.lower() == "version"), FORMAT_VERSION)
    if type(version) is not int or version < 1:
        raise SetupError(f"version is the number of the file's format, and not {version!r}. Leave it out.")
    if version > FORMAT_VERSION:
        raise SetupError(f"sweep format {version} needs a newer tlpool.")


def _checked(table: Table, shape: type[_Schema]) -> _Schema:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise SetupError("a key is given twice, in different letter case.")
    for key in table:
        if key.lower() not in shape.__struct_fields__:
            hint = nearest(key.lower(), shape.__struct_fields__)
            if key.lower() in _SweepTable.__struct_fields__ and key.lower() != "version":
                hint = " It belongs above the first [[kernel]]."
            elif not hint and issubclass(shape, _Arguments):
                hint = " An argument of the kernel goes in `kwargs`."
            raise SetupError(f"unknown key {key!r}.{hint} The keys are {', '.join(shape.__struct_fields__)}.")
    try:
        return msgspec.convert(lowered, shape)
    except msgspec.ValidationError as error:
        hint = " Write [[kernel]], with two brackets." if isinstance(lowered.get("kernel"), dict) else ""
        raise SetupError(f"{str(error).replace('$.', '').replace('`object`', '`table`')}.{hint}") from None


def _axes(grid: Table) -> dict[str, Sequence[Any]]:
    for name, values in grid.items():
        if not isinstance(values, list | dict) or not values:
            raise SetupError(f"the grid's {name!r} must be an array of at least one value, or a range.")
    return {
        name: quantities.values_in(name, axis) if isinstance(axis, dict) else axis
        for name, axis in grid.items()
    }


def _case_axes(cases: list[Table] | Table) -> dict[str, Sequence[Any]]:
    """`cases` as one table is a grid, in which a single value stands for itself."""
    if isinstance(cases, dict):
        return _axes({name: value if _is_axis(value) else [value] for name, value in cases.items()})
    for name in {name: None for case in cases for name, value in case.items() if quantities.is_range(value)}:
        log.warning(f"{name!r} is passed as a table. For a range, write `cases` as one table, with no [ ].")
    return {}


def _is_axis(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and "from" in map(str.lower, value))


def _count(table: _KernelTable, cases: Table, grid: Table) -> tuple[int, int]:
    """The table's jobs and the keywords of each, before any is made. Too many jobs are refused here."""
    listed = table.cases if isinstance(table.cases, list) else [table.cases]
    configs = table.configs or [{}]
    # Each axis of two or more values at least doubles the count.
    axes = sorted(map(len, [*cases.values(), *grid.values()]), reverse=True)[:64]
    try:
        check_count(jobs := len(listed) * len(configs) * math.prod(axes))
    except SetupError as error:
        raise SetupError(f"{error}{' Or have `tlpool tune --trials N` sample it.' * bool(grid)}") from None
    widest = max(map(len, listed), default=0) + max(map(len, configs))
    return jobs, len(table.kwargs) + len(grid) + widest


def _kernel(
    table: _KernelTable, cases: list[Table], grid: dict[str, Sequence[Any]], base: str
) -> SweepKernel:
    if not cases:
        raise SetupError("no jobs: `cases` is empty.")
    case_names = {name for case in cases for name in case}
    if both := sorted(case_names & table.grid.keys()):
        raise SetupError(f"{both[0]!r} is in both `cases` and `grid`. Keep one.")
    if table.configs == []:
        raise SetupError("no jobs: `configs` is empty.")
    config_names = {name for config in table.configs or () for name in config}
    if both := sorted(config_names & (case_names | table.grid.keys())):
        raise SetupError(f"{both[0]!r} is in `configs`, and also in `cases` or `grid`. Keep one.")
    known = case_names | config_names | table.grid.keys() | table.kwargs.keys()
    for rule in table.exclude:
        if not rule:
            raise SetupError("an empty table in `exclude` would remove every job.")
        for name in rule.keys() - known:
            raise SetupError(f"`exclude` names {name!r}, which no job has.{nearest(name, known)}")
    constraints = [table.constraints] if isinstance(table.constraints, str) else table.constraints

    kernel: str | Job = table.name.strip()
    if table.factory is not None:
        factory = _checked(table.factory, _Arguments)
        kernel = Job(kernel, _value(factory.args), _keywords(factory.kwargs), _base=base)
    job = Job(
        kernel,
        _value(table.args),
        _keywords(table.kwargs),
        out_idx=table.out_idx,
        pass_configs=table.pass_configs and dict(_flatten(table.pass_configs)),
        compile_flags=table.compile_flags,
        execution_backend=table.execution_backend,
        _base=base,
    )
    return SweepKernel(
        cases=tuple(replace(job, kwargs={**job.kwargs, **_keywords(case)}) for case in cases),
        grid={name: tuple(_setting(name, each) for each in axis) for name, axis in grid.items()},
        exclude=tuple(map(_config, table.exclude)),
        reference=table.reference,
        listed=tuple(map(_config, table.configs or [{}])),
        inputs=table.inputs,
        rtol=table.rtol,
        atol=table.atol,
        constraints=tuple(Constraint(source, known) for source in constraints),
        hints=table.hints if isinstance(table.hints, str) else tuple(map(_config, table.hints)),
        trials=table.trials,
    )


def _config(table: Table) -> Table:
    return {name: _setting(name, value) for name, value in table.items()}


def _setting(name: str, value: Any) -> Any:
    if name != PASS_CONFIGS:
        return _value(value)
    if not isinstance(value, dict):
        raise SetupError(f"a config's pass_configs must be a table, not {value!r}.")
    return dict(_flatten(value))


def _flatten(table: Table) -> Iterator[tuple[str, Any]]:
    """Undo TOML's reading of an unquoted `tl.enable_fast_math` as a nested table."""
    if nests_deeper(table, MAX_DEPTH):
        raise SetupError(f"pass_configs is nested more than {MAX_DEPTH} deep.")
    for key, value in table.items():
        if isinstance(value, dict) and "." not in key:
            yield from ((f"{key}.{inner}", setting) for inner, setting in value.items())
        else:
            yield key, value


def _keywords(table: Table, depth: int = 0) -> Table:
    return {name: _value(value, depth) for name, value in table.items()}


def _value(value: Any, depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise SetupError(f"a value is nested more than {MAX_DEPTH} deep.")
    if isinstance(value, list):
        return tuple(_value(item, depth + 1) for item in value)
    if not isinstance(value, dict):
        return value
    form = {key.lower(): item for key, item in value.items()}
    if "dtype" in form and len(value) == 1:
        return DType(str(form["dtype"]))
    if "tensor" not in form:
        return _keywords(value, depth + 1)
    shape = form["tensor"]
    sized = isinstance(shape, list) and all(type(size) is int and size >= 0 for size in shape)
    if not sized or "dtype" not in form or len(value) != 2:
        raise SetupError(f'a tensor is written {{ tensor = [1, 4096], dtype = "float16" }}, not {value}.')
    return Tensor(shape, form["dtype"])
