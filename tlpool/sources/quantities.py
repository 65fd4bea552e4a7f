"""Ranges and durations, as people write them."""

import re
from collections.abc import Sequence
from typing import Any

from tlpool.errors import SetupError
from tlpool.jobs import MAX_JOBS

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


def is_range(value: Any) -> bool:
    return isinstance(value, dict) and {"from", "to"} <= {key.lower() for key in value}


def values_in(name: str, table: dict[str, Any]) -> Sequence[int]:
    """Of a range, whose end is included."""
    form = {key.lower(): value for key, value in table.items()}
    is_known = form.keys() - {"from", "to"} in (set(), {"step"}, {"times"}) and len(form) == len(table)
    if not (is_range(table) and is_known and all(type(value) is int for value in form.values())):
        raise SetupError(
            f"{name!r} must be an array, or a range of whole numbers such as "
            "{ from = 32, to = 256, step = 32 } or { from = 32, to = 256, times = 2 }."
        )
    if not all(-(2**63) <= value < 2**63 for value in form.values()):  # TOML's limit, which tomllib lacks
        raise SetupError(f"the numbers in the range of {name!r} must fit in 64 bits.")
    first, last, step = form["from"], form["to"], form.get("step", 1)
    if first > last or step < 1 or ("times" in form and (first < 1 or form["times"] < 2)):
        raise SetupError(f"the range of {name!r} must go up from `from` to `to`.")
    if (last - first) // step >= MAX_JOBS and "times" not in form:
        raise SetupError(f"the range of {name!r} has more than {MAX_JOBS:,} values.")
    if "times" not in form:
        return range(first, last + 1, step)
    values = [first]
    while values[-1] * form["times"] <= last:
        values.append(values[-1] * form["times"])
    return values


def seconds(budget: object) -> float:
    """A number of seconds, or text such as "90", "2m" or "1.5h"."""
    amount = budget
    if isinstance(budget, str) and (found := re.fullmatch(r"(.*?) ?([a-z]*)", budget.strip().lower())):
        try:
            amount = float(found[1] or found[2]) * _SECONDS[found[2] if found[1] else ""]
        except (ValueError, KeyError):
            amount = None
    if not (isinstance(amount, int | float) and amount > 0):
        raise SetupError(
            f"The budget must be a positive number of seconds, or a time such as 2m or 1h, not {budget!r}."
        )
    return amount


def check_trials(trials: object) -> None:
    if trials is not None and not (type(trials) is int and 1 <= trials <= MAX_JOBS):
        raise SetupError(f"trials must be a whole number from 1 to {MAX_JOBS:,}, not {trials!r}.")
