"""Python runs this at start-up in each process of a program that tlpool runs.

It must cost nothing in a process that never uses TileLang, and that may be any Python 3. So it
imports only the standard library, and brings in tlpool when the program imports TileLang.
"""

from __future__ import annotations

import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

VARIABLE = "TLPOOL_SESSIONS"
_WHEN_SIMULATED = ("torch", "tvm_ffi", "triton", "pynvml", "cuda.bindings", "_pytest.config")


def _load(name: str, file: str, is_shared: bool = False) -> Any:
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = importlib.util.module_from_spec(spec)
    if is_shared:
        sys.modules[name] = module
    spec.loader.exec_module(module)
    return module


def _is_optional(sessions: str) -> bool:
    """As `Session.is_optional`."""
    import json

    return all(
        each["live"] and each["live"]["on_miss"] != "fail" and not each["output"]
        for each in json.loads(sessions)
    )


def _watch(sessions: str, package: str) -> None:
    def run(name: str, execute: Callable[[], None]) -> None:
        try:
            if "tlpool" not in sys.modules:  # the program's Python need not have it installed
                _load("tlpool", f"{package}/__init__.py", is_shared=True)
            from tlpool.intercept import attach
        except (ImportError, SyntaxError, AttributeError) as error:  # as in too old a Python
            text = f"tlpool cannot work inside {sys.executable}: {error}. Install tlpool for that Python."
            if not _is_optional(sessions):
                raise SystemExit(text) from None
            if name == "tilelang":
                print(f"{text} The program compiles by itself.", file=sys.stderr)
            return execute()
        attach.inherit(sessions)
        attach.importing(name, execute)

    names = ["tilelang"]
    if '"profile": {' in sessions:
        names += _WHEN_SIMULATED
        _load("tlpool.assertions", f"{package}/intercept/boot/assertions.py").install()
    elif '"gpu": {' in sessions:
        names += ["torch", "tvm_ffi"]
    sys.meta_path.insert(0, _load("tlpool.hook", f"{package}/process/import_hook.py").Finder(names, run))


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
