"""The values that a program is given in place of those that only a GPU could have produced."""

import operator
import sys
from collections.abc import Callable
from typing import Any

from tlpool.adapter.simulated_gpu import branches, frames

# 1 is a valid size, count and index. A tiny float passes for an error, and can be divided by.
INTEGER = 1
FLOAT = 1e-12

count = 0  # in this test, or else in this process
on_invented: Callable[[str, str, int], None] = lambda what, file, line: None  # noqa: E731


def note(what: str) -> None:
    """`what` completes "The program was given invented values for ..."."""
    global count
    count += 1
    frame = sys._getframe()
    while frame.f_back and not frames.is_the_programs(frame):
        frame = frame.f_back
    on_invented(what, frame.f_code.co_filename, frame.f_lineno)


def start_afresh() -> None:
    global count
    count = 0
    branches.start_afresh()


def milliseconds() -> float:
    note("a timing")
    return InventedFloat(1.0)


def number(value: Any) -> Any:
    """The same value, marked so that a branch on it takes the side that goes on."""
    if isinstance(value, list):
        return [number(each) for each in value]
    return _MARKED.get(type(value), type(value))(value)


class InventedBool(int):
    def __bool__(self) -> bool:
        return branches.choose(sys._getframe(1), int.__bool__(self))

    def __repr__(self) -> str:
        return repr(int.__bool__(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (int(self),)


class InventedInt(int):
    """Arithmetic gives plain integers, since they become sizes and kernel arguments."""

    __bool__ = InventedBool.__bool__

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


class InventedFloat(float):
    def __bool__(self) -> bool:
        return branches.choose(sys._getframe(1), float.__bool__(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


_MARKED: dict[type, type] = {bool: InventedBool, int: InventedInt, float: InventedFloat}


def _marking(operation: Callable[..., Any], plain: type, is_reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(isinstance(each, int | float) for each in operands):
            return NotImplemented
        values = [plain(operands[0]), *(float(x) if isinstance(x, float) else int(x) for x in operands[1:])]
        try:
            return number(operation(*(values[::-1] if is_reflected else values)))
        except ZeroDivisionError:
            return InventedFloat(FLOAT)

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(InventedInt, f"__{_name}__", _marking(getattr(operator, _name), int))
    setattr(InventedFloat, f"__{_name}__", _marking(getattr(operator, _name), float))
for _name in ("add", "sub", "mul", "truediv", "pow", "abs", "neg"):
    setattr(InventedFloat, f"__{_name}__", _marking(getattr(operator, _name), float))
for _name in ("add", "sub", "mul", "truediv"):
    setattr(InventedFloat, f"__r{_name}__", _marking(getattr(operator, _name), float, is_reflected=True))
