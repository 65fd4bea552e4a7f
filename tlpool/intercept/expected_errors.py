"""Noticing that a test waits for an AssertionError, which usually comes from a function that it calls."""

import functools
from typing import Any

_KINDS = ("expected_exceptions", "expected_exception", "expected")  # pytest's, older pytest's, unittest's

waiting = 0


@functools.cache
def watch(manager: Any) -> None:
    """`manager` is the class of a block such as `pytest.raises(...)`."""
    stock_enter, stock_exit = manager.__enter__, manager.__exit__

    def enter(block: Any) -> Any:
        global waiting
        waiting += _expects_assertion(block)
        return stock_enter(block)

    def leave(block: Any, *error: Any) -> Any:
        global waiting
        waiting -= _expects_assertion(block)
        return stock_exit(block, *error)

    manager.__enter__, manager.__exit__ = enter, leave


def _expects_assertion(block: Any) -> bool:
    return any(issubclass(AssertionError, getattr(block, name, ())) for name in _KINDS)
