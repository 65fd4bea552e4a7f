"""What the user asks a sweep to do, checked before any work starts."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tlpool.adapter.user_code import pickling
from tlpool.core.measurement import PASS_CONFIGS
from tlpool.errors import SetupError
from tlpool.jobs import MAX_JOBS, Job, check_count
from tlpool.sources.sweep import Sweep

DEFAULT_TRIAL_TIMEOUT = 30.0

Function = str | Callable[..., Any]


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

    @classmethod
    def checked(
        cls,
        job: Job,
        configs: Iterable[Mapping[str, Any]] | None,
        reference: Function | None,
        inputs: Function | None,
        rtol: float | None,
        atol: float | None,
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
        return cls(job, listed, *functions, rtol, atol, captured is not None)


@dataclass(frozen=True)
class Limits:
    budget: float | None = None
    fresh: bool = False
    timeout: float | None = None
    trial_timeout: float | None = None

    def __post_init__(self) -> None:
        for name in ("budget", "timeout", "trial_timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value > 0):
                what = name.replace("_", " ")
                raise SetupError(f"The {what} must be a positive number of seconds, not {value!r}.")


def of_sweep(sweep: Sweep) -> list[TuneSpec]:
    specs = []
    for number, kernel in enumerate(sweep.kernels, 1):
        for case in kernel.cases:
            configs = list(kernel.configs(case))
            if not configs:
                continue
            given = None if configs == [{}] else configs
            try:
                specs.append(
                    TuneSpec.checked(case, given, kernel.reference, kernel.inputs, kernel.rtol, kernel.atol)
                )
            except SetupError as error:
                raise SetupError(f"{sweep.path}, [[kernel]] {number}: {error}") from None
    return specs


def _supply(inputs: list[Any], _params: object) -> list[Any]:
    return inputs


def _function(name: str, function: Function | None, job: Job) -> Job | None:
    if function is None:
        return None
    if not (callable(function) or (isinstance(function, str) and ":" in function)):
        raise SetupError(f"{name} must be a function, or its name as 'file.py:attribute', not {function!r}.")
    return Job(function.strip() if isinstance(function, str) else function, _base=job._base)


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
