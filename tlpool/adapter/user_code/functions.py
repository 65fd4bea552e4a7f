"""Looking inside a user's functions, and through the decorators around them."""

import functools
import types
from collections.abc import Iterator
from typing import Any

from tlpool.adapter.user_code.deferred import Deferred
from tlpool.core.user_files import is_installed

_is_installed = functools.cache(is_installed)


def is_own(module: object) -> bool:
    """Whether it is a module with a file of the user's, and no installed one."""
    file = vars(module).get("__file__") if isinstance(module, types.ModuleType) else None
    return bool(file) and not _is_installed(str(file))


def cells(function: types.FunctionType) -> list[Any]:
    return [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]


def codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code, and all that is nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from codes(constant)


def names(code: types.CodeType) -> set[str]:
    return {name for each in codes(code) for name in each.co_names}


def decorated(thing: Any) -> list[Any]:
    """What one of TileLang's decorators was put on, if the thing is such a decorator's result."""
    state = getattr(thing, "__dict__", {}) if type(thing).__module__.startswith("tilelang.") else {}
    return [state[name] for name in ("jit_impl", "func", "orig_func") if name in state][:1]


def function_of(thing: Any) -> types.FunctionType | None:
    for inner in [thing.__wrapped__] if isinstance(thing, Deferred) else decorated(thing):
        return function_of(inner)
    return thing if isinstance(thing, types.FunctionType) else None
