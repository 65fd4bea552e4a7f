"""What the user asks a sweep to do, checked before any work starts."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tlpool.adapter.user_code import pickling
from tlpool.core.measurement import MAX_HINTS, PASS_CONFIGS
from tlpool.errors import SetupError, nearest
from tlpool.jobs import MAX_JOBS, Job, axis_values, check_count
from tlpool.sources import quantities
from tlpool.sources.constraints import Constraint
from tlpool.sources.space import LISTABLE, MAX_PARAMETERS, Config, Space
from tlpool.sources.sweep import Sweep

DEFAULT_TRIAL_TIMEOUT = 30.0

Function = str | Callable[..., Any]
Constraints = str | Callable[[Config], bool] | Sequence[str | Callable[[Config], bool]]


@dataclass(frozen=True)
class TuneSpec:
    """One case. The reference and the supplier are jobs only so that they travel as a kernel does."""

    job: Job
    configs: tuple[dict[str, Any], ...] | None  # None for those of the kernel's `@autotune`
    reference: Job | None
    inputs: Job | None
    rtol: float | None
    atol: float | None
    captured: bool = False  # whether the inputs are those of the caller's `set_autotune_inputs`
    space: Space | None = None  # in place of `configs`, for a guided search
    trials: int | None = None  # unless the sweep's limits give a number
    hints: Job | tuple[Mapping[str, Any], ...] = ()
    exports: bool = True  # whether to write TileLang's tuning result for an `@autotune` call
    job_for: Callable[[Config], Job] | None = None  # for a caller that elaborates each config itself

    @classmethod
    def checked(
        cls,
        job: Job,
        configs: Iterable[Mapping[str, Any]] | None,
        reference: Function | None,
        inputs: Function | None,
        rtol: float | None,
        atol: float | None,
        hints: Function | Iterable[Mapping[str, Any]] = (),
    ) -> "TuneSpec":
        if not isinstance(job, Job):
            raise SetupError(f"Expected a tlpool.Job, not a {type(job).__name__}.")
        for name, value in {"rtol": rtol, "atol": atol}.items():
            if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
                raise SetupError(f"{name} must be a number, zero or more, not {value!r}.")
        captured = pickling.autotune_inputs() if inputs is None else None
        if captured is not None:
            inputs = partial(_supply, list(captured))
        functions = (_function("reference", reference, job), _function("inputs", inputs, job))
        listed = None if configs is None else _configs(configs)
        is_listed = isinstance(hints, Iterable) and not isinstance(hints, str)
        starts = _hints(hints) if is_listed else _function("hints", hints, job)
        return cls(job, listed, *functions, rtol, atol, captured is not None, hints=starts or ())

    def within(self, space: Space, is_sampled: bool) -> "TuneSpec":
        if list(space.listed) == [{}] and not space.grid:
            return replace(self, configs=None)
        names = {*space.grid, *(name for config in space.listed for name in config)}
        if isinstance(self.hints, tuple):
            for name in {name for hint in self.hints for name in hint} - names:
                raise SetupError(f"A hint names {name!r}, which no config has.{nearest(name, names)}")
        if is_sampled and len(names) > MAX_PARAMETERS:
            raise SetupError(f"A guided search takes {MAX_PARAMETERS} parameters, and not {len(names):,}.")
        if is_sampled:
            return replace(self, configs=None, space=space)
        check_count(space.size)
        return replace(self, configs=tuple(space))

    def on_grid(
        self, grid: Mapping[str, Iterable[Any]] | None, constraints: Constraints, is_sampled: bool
    ) -> "TuneSpec":
        """With the `grid` and the `constraints` of `Pool.tune`."""
        if not (isinstance(grid, Mapping | None) and all(isinstance(name, str) for name in grid or ())):
            raise SetupError(f"grid must be a dictionary, like {{'stages': [2, 3]}}, not {grid!r}.")
        axes = {name: axis_values(name, axis) for name, axis in (grid or {}).items()}
        if PASS_CONFIGS in axes:
            _configs({PASS_CONFIGS: each} for each in axes[PASS_CONFIGS])
        listed = self.configs or ({},)
        names = {name for config in listed for name in config}
        for name in names & axes.keys():
            raise SetupError(f"{name!r} is in both `configs` and `grid`. Keep one.")
        given: Any = constraints if isinstance(constraints, list | tuple) else [constraints]
        if given and not (names or axes):
            raise SetupError("`constraints` need `configs` or a `grid`.")
        if not all(callable(each) or isinstance(each, str) for each in given):
            raise SetupError(f"A constraint must be an expression or a function, not {constraints!r}.")
        known = {*names, *axes, *self.job.kwargs}
        tests = [Constraint(each, known) if isinstance(each, str) else each for each in given]
        space = Space(listed, axes, lambda config: all(test({**self.job.kwargs, **config}) for test in tests))
        narrowed = self.within(space, is_sampled) if axes or names else self
        if narrowed.configs == ():
            raise SetupError("There are no configs to try: the constraints remove every one.")
        return narrowed


@dataclass(frozen=True)
class Limits:
    budget: float | None = None
    fresh: bool = False
    timeout: float | None = None
    trial_timeout: float | None = None
    trials: int | None = None
    seed: int = 0

    @property
    def is_guided(self) -> bool:
        return bool(self.trials or self.budget)

    def __post_init__(self) -> None:
        quantities.check_trials(self.trials)
        if type(self.seed) is not int:
            raise SetupError(f"The seed must be a whole number, not {self.seed!r}.")
        for name in ("budget", "timeout", "trial_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value > 0):
                what = name.replace("_", " ")
                raise SetupError(f"The {what} must be a positive number of seconds, not {value!r}.")


def of_sweep(sweep: Sweep) -> list[TuneSpec]:
    specs = []
    for number, kernel in enumerate(sweep.kernels, 1):
        for case in kernel.cases:
            space = kernel.space(case)
            try:
                is_listable = space.size <= LISTABLE or not kernel.is_sampled
                if is_listable and next(iter(space), None) is None:
                    continue
                checks = kernel.reference, kernel.inputs, kernel.rtol, kernel.atol
                whole = TuneSpec.checked(case, None, *checks, kernel.hints)
                specs.append(replace(whole.within(space, kernel.is_sampled), trials=kernel.trials))
            except SetupError as error:
                raise SetupError(f"{sweep.path}, [[kernel]] {number}: {error}") from None
    return specs


def _supply(inputs: list[Any], _params: object) -> list[Any]:
    return inputs


def _function(name: str, function: object, job: Job) -> Job | None:
    if function is None:
        return None
    if not (callable(function) or (isinstance(function, str) and ":" in function)):
        raise SetupError(f"{name} must be a function, or its name as 'file.py:attribute', not {function!r}.")
    return Job(function.strip() if isinstance(function, str) else function, _base=job._base)


def _hints(hints: Any) -> tuple[Mapping[str, Any], ...]:
    listed = tuple(itertools.islice(hints, MAX_HINTS + 1))
    if len(listed) > MAX_HINTS:
        raise SetupError(f"A search takes up to {MAX_HINTS} hints, and there are more.")
    if not all(isinstance(hint, Mapping) for hint in listed):
        raise SetupError("hints must be a list of dictionaries, or a function that returns hints.")
    return listed


def _configs(configs: Iterable[Mapping[str, Any]]) -> tuple[dict[str, Any], ...]:
    expected = "configs must be a list of dictionaries, like [{'stages': 2}, {'stages': 3}]"
    if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
        raise SetupError(f"{expected}, not a {type(configs).__name__}.")
    listed = list(itertools.islice(configs, MAX_JOBS + 1))
    check_count(len(listed))
    if not listed:
        raise SetupError("There are no configs to try.")
    for config in listed:
        if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
            raise SetupError(f"{expected}, and one is {config!r}.")
        if not isinstance(config.get(PASS_CONFIGS) or {}, Mapping):
            raise SetupError(f"A config's pass_configs must be a dictionary, not {config[PASS_CONFIGS]!r}.")
    return tuple(map(dict, listed))
