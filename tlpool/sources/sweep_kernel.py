"""One [[kernel]] table of a sweep file: its jobs, and warnings about those that it drops."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tlpool.errors import SetupError, log
from tlpool.jobs import Job
from tlpool.sources.constraints import Constraint
from tlpool.sources.space import LISTABLE, Space, text
from tlpool.wording import counted

_MAX_WARNINGS = 10

Table = dict[str, Any]
_Match = tuple[tuple[str, ...], str]  # the names in a rule of `exclude`, and their values as text


@dataclass(frozen=True)
class SweepKernel:
    """One [[kernel]] table."""

    cases: tuple[Job, ...]
    grid: dict[str, Sequence[Any]]
    exclude: tuple[Table, ...]
    reference: str | None
    listed: tuple[Table, ...] = ({},)  # `configs`: each is taken with every point of the grid
    inputs: str | None = None
    rtol: float | None = None
    atol: float | None = None
    constraints: tuple[Constraint, ...] = ()
    hints: str | tuple[Table, ...] = ()
    trials: int | None = None
    is_sampled: bool = False  # a guided search is to try only some configs, so nothing may list them

    def size(self) -> int:
        """The number of jobs before exclusions."""
        return len(self.cases) * len(self.listed) * math.prod(map(len, self.grid.values()))

    def space(self, case: Job) -> Space:
        return Space(self.listed, self.grid, functools.partial(self._allows, case))

    def survey(self) -> tuple[list[Job], list[Table]]:
        """The cases that are left with no job, and the rules of `exclude` that match no job."""
        if not (self.exclude or self.constraints):
            return [], []
        if self.is_sampled and self.size() > LISTABLE:
            return [], []  # the search says so if it finds no config
        emptied, used = [], set()
        for case in self.cases:
            kept = False
            for point in Space(self.listed, self.grid):
                used.update(self._matches({**case.kwargs, **point}))
                kept = self._allows(case, point) or kept
            if not kept:
                emptied.append(case)
        return emptied, [rule for rule in self.exclude if _match(tuple(rule), rule) not in used]

    def values_of(self, name: str) -> dict[str, Any]:
        """What the jobs have for a keyword, by its text."""
        tables = (*self.listed, *(case.kwargs for case in self.cases))
        values = self.grid.get(name) or [table[name] for table in tables if name in table]
        return {text(value): value for value in values}

    def _allows(self, case: Job, point: Table) -> bool:
        given = {**case.kwargs, **point}
        return not self._matches(given) and all(holds(given) for holds in self.constraints)

    def _matches(self, given: Table) -> list[_Match]:
        return [match for names, rules in self._rules.items() if (match := _match(names, given)) in rules]

    @functools.cached_property
    def _rules(self) -> dict[tuple[str, ...], set[_Match]]:
        """By their names, so that a long list of rules costs a job no more than a short one."""
        rules: dict[tuple[str, ...], set[_Match]] = {}
        for rule in self.exclude:
            rules.setdefault(tuple(rule), set()).add(_match(tuple(rule), rule))
        return rules


def review_exclusions(path: Path, kernels: Sequence[SweepKernel]) -> None:
    """Only warnings while any job is left: a file may well switch a part off, or keep a rule for later."""
    surveys = []
    for number, kernel in enumerate(kernels, 1):
        try:
            surveys.append((kernel, *kernel.survey()))
        except SetupError as error:
            raise SetupError(f"{path}, [[kernel]] {number}: {error}") from None
    if all(len(emptied) == len(kernel.cases) for kernel, emptied, _ in surveys):
        raise SetupError(f"{path}: no jobs: {_what_drops(kernels)} removes every one.")
    warnings = (
        f"{path}, [[kernel]] {number}: {warning}"
        for number, survey in enumerate(surveys, 1)
        for warning in _exclusion_warnings(*survey)
    )
    for warning in itertools.islice(warnings, _MAX_WARNINGS):
        log.warning(warning)
    if next(warnings, None):
        log.warning(f"{path}: there are more warnings about `exclude` than these {_MAX_WARNINGS}.")


def _exclusion_warnings(kernel: SweepKernel, emptied: list[Job], idle: list[Table]) -> Iterator[str]:
    cause = _what_drops([kernel])
    if len(emptied) == len(kernel.cases):
        yield f"{cause} removes every job of {kernel.cases[0].kernel}, so the table is left out."
    elif emptied:
        named = ", ".join(map(str, emptied[:3])) + f" and {len(emptied) - 3:,} more" * (len(emptied) > 3)
        yield f"{cause} removes every job of {counted(len(emptied), 'case')}, which leaves out {named}."
    for rule in idle:
        yield f"{_written(rule)} in `exclude` matches no job. {_why_idle(kernel, rule)}"


def _what_drops(kernels: Sequence[SweepKernel]) -> str:
    keys = [key for key in ("exclude", "constraints") if any(getattr(each, key) for each in kernels)]
    return " or ".join(f"`{key}`" for key in keys)


def _why_idle(kernel: SweepKernel, rule: Table) -> str:
    for name, value in rule.items():
        if text(value) not in (held := kernel.values_of(name)):
            choices = ", ".join(map(_written, itertools.islice(held.values(), 8))) + ", ..." * (len(held) > 8)
            listed = isinstance(value, tuple) and any(text(item) in held for item in value)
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
    return names, text([given.get(name) for name in names])
