"""Python runs this at start-up in each process of a program under `record` or `check`.

It must cost nothing in a process that never uses TileLang, and that may be any Python 3. So it
imports only the standard library, and brings in tlpool when the program imports TileLang.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection
    from typing import Any

VARIABLE = "TLPOOL_SESSIONS"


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


def _watch(sessions: str, package: str) -> None:
    def run(name: str, execute: Callable[[], None]) -> None:
        try:
            if "tlpool" not in sys.modules:  # the program's Python need not have it installed
                spec: Any = importlib.util.spec_from_file_location("tlpool", f"{package}/__init__.py")
                sys.modules["tlpool"] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules["tlpool"])
            from tlpool.intercept import attach
        except (ImportError, SyntaxError) as error:
            raise SystemExit(
                f"tlpool cannot work inside {sys.executable}: {error}. Install tlpool for that Python."
            ) from None
        attach.inherit(sessions)
        attach.importing(name, execute)

    simulated = '"profile": {' in sessions
    sys.meta_path.insert(0, Finder(("tilelang", "torch", "tvm_ffi") if simulated else ("tilelang",), run))


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    if os.environ.get(VARIABLE):
        _watch(os.environ[VARIABLE], os.path.dirname(os.path.dirname(folder)))
    # This file hides the program's own sitecustomize, which must still run.
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _start()
