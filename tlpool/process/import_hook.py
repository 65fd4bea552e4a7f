"""Acting on the import of a module. It also runs without the rest of tlpool, in any Python 3."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any


class Finder:
    """Has `run(name, execute)` execute each of these modules, when the program imports it."""

    def __init__(self, names: Collection[str], run: Callable[[str, Callable[[], None]], None]) -> None:
        self._names = names
        self._run = run

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._names:
            return None
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self._run)
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any, run: Callable[[str, Callable[[], None]], None]) -> None:
        self._loader = loader
        self._run = run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._run(module.__name__, lambda: self._loader.exec_module(module))
