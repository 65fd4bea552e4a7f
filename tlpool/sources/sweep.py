"""Sweep files: reading, checking, and expanding them into jobs."""

import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from tlpool.core.gpus import Profile, resolve
from tlpool.core.measurement import PASS_CONFIGS, Candidate
from tlpool.core.toml_files import MAX_DEPTH, nests_deeper, read_toml
from tlpool.errors import SetupError, log, nearest
from tlpool.jobs import DType, Job, Tensor, check_count, combinations
from tlpool.wording import counted

MAX_KEYWORDS = 50_000_000  # each job has a copy of its own
_MAX_WARNINGS = 10

Table = dict[str, Any]
_Match = tuple[tuple[str, ...], str]  # the names in a rule of `exclude`, and their values as text


class _Arguments(msgspec.Struct):
    args: list[Any] = []
    kwargs: Table = {}


class _KernelTable(_Arguments, kw_only=True):
    name: str
    cases: list[Table] = msgspec.field(default_factory=lambda: [{}])
    grid: Table = {}
    configs: list[Table] | None = None
    exclude: list[Table] = []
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
    kernel: list[Table] = []


_Schema = TypeVar("_Schema", bound=msgspec.Struct)


@dataclass(frozen=True)
class SweepKernel:
    """One [[kernel]] table."""

    cases: tuple[Job, ...]
    grid: dict[str, tuple[Any, ...]]
    exclude: tuple[Table, ...]
    reference: str | None
    listed: tuple[Table, ...] = ({},)  # `configs`: each is taken with every point of the grid
    inputs: str | None = None
    rtol: float | None = None
    atol: float | None = None

    def size(self) -> int:
        """The number of jobs before exclusions."""
        return len(self.cases) * len(self.listed) * math.prod(map(len, self.grid.values()))

    def configs(self, case: Job) -> Iterator[Table]:
        """The points of the grid that are not excluded for this case."""
        return (point for point in self._points() if not self._matches(case, point))

    def survey(self) -> tuple[list[Job], list[Table]]:
        """The cases that `exclude` leaves no job of, and the rules that match no job."""
        if not self.exclude:
            return [], []
        emptied, used = [], set()
        for case in self.cases:
            kept = False
            for point in self._points():
                matches = self._matches(case, point)
                used.update(matches)
                kept = kept or not matches
            if not kept:
                emptied.append(case)
        return emptied, [rule for rule in self.exclude if _match(tuple(rule), rule) not in used]

    def values_of(self, name: str) -> dict[str, Any]:
        """What the jobs have for a keyword, by its text."""
        tables = (*self.listed, *(case.kwargs for case in self.cases))
        values = self.grid.get(name) or [table[name] for table in tables if name in table]
        return {_text(value): value for value in values}

    def _points(self) -> Iterator[Table]:
        return (
            {**config, **rest} for config, rest in itertools.product(self.listed, combinations(self.grid))
        )

    def _matches(self, case: Job, point: Table) -> list[_Match]:
        given = {**case.kwargs, **point}
        return [match for names, rules in self._rules.items() if (match := _match(names, given)) in rules]

    @functools.cached_property
    def _rules(self) -> dict[tuple[str, ...], set[_Match]]:
        """By their names, so that a long list of rules costs a job no more than a short one."""
        rules: dict[tuple[str, ...], set[_Match]] = {}
        for rule in self.exclude:
            rules.setdefault(tuple(rule), set()).add(_match(tuple(rule), rule))
        return rules


@dataclass(frozen=True)
class Sweep:
    path: Path
    gpus: tuple[str, ...]
    timeout: float | None
    kernels: tuple[SweepKernel, ...]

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
            for point in kernel.configs(case)
        ]


def read(path: Path) -> Sweep:
    if re.search(r"\.py(:[\w.]+)?$", path.name, re.I):
        name = str(path) if ":" in path.name else f"{path}:my_kernel"
        raise SetupError(
            f"{path} is Python, and not a sweep file. Give a .toml file that names the kernel, such as:\n"
            f'  [[kernel]]\n  name = "{name}"\n  args = [1024, 1024]'
        )
    document = read_toml(path)
    if "arch" in document and "kernel" not in document:
        raise SetupError(f"{path} is a GPU profile, and not a sweep file. Put -g before it.")
    where = f"{path}"
    try:
        top = _checked(document, _SweepTable)
        if not top.kernel:
            raise SetupError("no jobs: there is no [[kernel]] table.")
        if top.timeout is not None and not top.timeout > 0:
            raise SetupError(f"timeout must be a positive number of seconds, not {top.timeout}.")
        kernels, keywords = [], 0
        for number, table in enumerate(top.kernel, 1):
            where = f"{path}, [[kernel]] {number}"
            checked = _checked(table, _KernelTable)
            if (keywords := keywords + _count_keywords(checked)) > MAX_KEYWORDS:
                raise SetupError(f"the jobs have more than {MAX_KEYWORDS:,} keyword arguments in all.")
            kernels.append(_kernel(checked, os.path.abspath(path.parent)))
        where = f"{path}"
        names = (top.gpus,) if isinstance(top.gpus, str) else tuple(top.gpus)
        sweep = Sweep(path, names, top.timeout, tuple(kernels))
        check_count(sweep.size())
    except SetupError as error:
        raise SetupError(f"{where}: {error}") from None
    _review_exclusions(sweep)
    return sweep


def _review_exclusions(sweep: Sweep) -> None:
    """Only warnings while any job is left: a file may well switch a part off, or keep a rule for later."""
    surveys = [(kernel, *kernel.survey()) for kernel in sweep.kernels]
    if all(len(emptied) == len(kernel.cases) for kernel, emptied, _ in surveys):
        raise SetupError(f"{sweep.path}: no jobs: `exclude` removes every one.")
    warnings = (
        f"{sweep.path}, [[kernel]] {number}: {warning}"
        for number, survey in enumerate(surveys, 1)
        for warning in _exclusion_warnings(*survey)
    )
    for warning in itertools.islice(warnings, _MAX_WARNINGS):
        log.warning(warning)
    if next(warnings, None):
        log.warning(f"{sweep.path}: there are more warnings about `exclude` than these {_MAX_WARNINGS}.")


def _exclusion_warnings(kernel: SweepKernel, emptied: list[Job], idle: list[Table]) -> Iterator[str]:
    if len(emptied) == len(kernel.cases):
        yield f"`exclude` removes every job of {kernel.cases[0].kernel}, so the table is left out."
    elif emptied:
        named = ", ".join(map(str, emptied[:3])) + f" and {len(emptied) - 3:,} more" * (len(emptied) > 3)
        yield f"`exclude` removes every job of {counted(len(emptied), 'case')}, which leaves out {named}."
    for rule in idle:
        yield f"{_written(rule)} in `exclude` matches no job. {_why_idle(kernel, rule)}"


def _why_idle(kernel: SweepKernel, rule: Table) -> str:
    for name, value in rule.items():
        if _text(value) not in (held := kernel.values_of(name)):
            choices = ", ".join(map(_written, itertools.islice(held.values(), 8))) + ", ..." * (len(held) > 8)
            listed = isinstance(value, tuple) and any(_text(item) in held for item in value)
            return f"The jobs have {name} = {choices}." + " Write a table for each value." * listed
    return "No job has all of these values."


def _written(value: Any) -> str:
    """As in the file, so that 128 and "128" can be told apart."""
    if isinstance(value, dict):
        return f"{{ {', '.join(f'{name} = {_written(item)}' for name, item in value.items())} }}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(_written, value))}]"
    return msgspec.json.encode(value).decode() if isinstance(value, str | bool) else str(value)


def _match(names: tuple[str, ...], given: Table) -> _Match:
    return names, _text([given.get(name) for name in names])


def _text(value: Any) -> str:
    """Equal for the same value only. Python's == would take 1, 1.0 and true for one another."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{name!r}:{_text(value[name])}' for name in sorted(value))}}}"
    if isinstance(value, tuple | list):
        return f"[{','.join(map(_text, value))}]"
    return repr(value)


def _checked(table: Table, shape: type[_Schema]) -> _Schema:
    lowered = {key.lower(): value for key, value in table.items()}
    if len(lowered) < len(table):
        raise SetupError("a key is given twice, in different letter case.")
    for key in table:
        if key.lower() not in shape.__struct_fields__:
            hint = nearest(key.lower(), shape.__struct_fields__)
            if key.lower() in _SweepTable.__struct_fields__:
                hint = " It belongs above the first [[kernel]]."
            elif not hint and issubclass(shape, _Arguments):
                hint = " An argument of the kernel goes in `kwargs`."
            raise SetupError(f"unknown key {key!r}.{hint} The keys are {', '.join(shape.__struct_fields__)}.")
    try:
        return msgspec.convert(lowered, shape)
    except msgspec.ValidationError as error:
        hint = " Write [[kernel]], with two brackets." if isinstance(lowered.get("kernel"), dict) else ""
        raise SetupError(f"{str(error).replace('$.', '').replace('`object`', '`table`')}.{hint}") from None


def _count_keywords(table: _KernelTable) -> int:
    """Of all the table's jobs, before any is made. Too many jobs are refused here."""
    for name, values in table.grid.items():
        if not isinstance(values, list) or not values:
            raise SetupError(f"the grid's {name!r} must be an array of at least one value.")
    configs = table.configs or [{}]
    # Each axis of two or more values at least doubles the count.
    axes = sorted(map(len, table.grid.values()), reverse=True)[:64]
    check_count(jobs := len(table.cases) * len(configs) * math.prod(axes))
    widest = max(map(len, table.cases), default=0) + max(map(len, configs))
    return jobs * (len(table.kwargs) + len(table.grid) + widest)


def _kernel(table: _KernelTable, base: str) -> SweepKernel:
    if not table.cases:
        raise SetupError("no jobs: `cases` is empty.")
    case_names = {name for case in table.cases for name in case}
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
        cases=tuple(replace(job, kwargs={**job.kwargs, **_keywords(case)}) for case in table.cases),
        grid={name: tuple(_setting(name, each) for each in axis) for name, axis in table.grid.items()},
        exclude=tuple(map(_config, table.exclude)),
        reference=table.reference,
        listed=tuple(map(_config, table.configs or [{}])),
        inputs=table.inputs,
        rtol=table.rtol,
        atol=table.atol,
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
