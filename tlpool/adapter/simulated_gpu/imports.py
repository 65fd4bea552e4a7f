"""Changing a module as soon as the program has imported it, without importing it."""

import sys
from collections.abc import Callable
from typing import Any

from tlpool.process.import_hook import Finder

_waiting: dict[str, list[Callable[[Any], object]]] = {}


def after_import(name: str, callback: Callable[[Any], object]) -> None:
    """`callback` is given the module, at once if it is there already."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _waiting.setdefault(name, []).append(callback)


def _run(name: str, execute: Callable[[], None]) -> None:
    execute()
    for callback in _waiting.pop(name, ()):
        callback(sys.modules[name])


_finder = Finder(_waiting, _run)
