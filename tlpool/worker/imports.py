"""Importing the user's code in a module parent, from this machine's files or the caller's."""

import builtins
import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from tlpool.adapter.user_code.pickling import provide_source
from tlpool.core import headers
from tlpool.core.messages import Code, Origin
from tlpool.core.user_files import is_installed, stamp

stamps: dict[str, tuple[int, int]] = {}  # of the user's files, when this process loaded them
_shipped = headers.provided
_JOURNAL = "read"


def prepare(origin: Origin, code: Code | None) -> None:
    sys.path[:] = dict.fromkeys([*origin.path, *sys.path])
    _shipped.update(code.files if code else {})
    at = sys.meta_path.index(importlib.machinery.PathFinder)
    sys.meta_path.insert(at, _UserCodeFinder(origin.path))
    if code:
        _serve_shipped_data()


@contextlib.contextmanager
def noting_reads(folder: Path) -> Iterator[None]:
    """Count a file that a module reads while it is imported, such as CUDA source, among its own."""
    listening = True
    journal = (folder / _JOURNAL).open("a", buffering=1)

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and listening and isinstance(args[0], str | os.PathLike):
            file = os.fsdecode(os.path.abspath(args[0]))
            reads = args[2] & os.O_ACCMODE == os.O_RDONLY and os.path.isfile(file)
            if reads and not file.startswith(("/proc/", "/sys/")) and not is_installed(file):
                print(json.dumps([file, stamps.setdefault(file, stamp(file))]), file=journal)

    sys.addaudithook(hear)
    try:
        yield
    finally:
        listening = False
        journal.close()


def read_so_far(folder: Path) -> dict[str, tuple[int, int]]:
    """From outside: the files of an import that has not ended."""
    with contextlib.suppress(OSError, ValueError):
        lines = (folder / _JOURNAL).read_text().split("\n")[:-1]
        return {file: (size, time) for file, (size, time) in map(json.loads, lines)}
    return {}


def load(name: str, origin: Origin) -> ModuleType:
    if origin.file is None or "." in (origin.module or ""):
        return importlib.import_module(name)
    spec = _spec(name if name not in sys.modules else f"_tlpool_{name}", origin.file)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    _UserCodeLoader(spec.name, origin.file).exec_module(module)
    return module


class _UserCodeLoader(importlib.machinery.SourceFileLoader):
    """Never uses bytecode, which outlives an edit of the same size within the same second."""

    def get_code(self, fullname: str) -> Any:
        data = _shipped.get(self.path)
        if data is None:
            stamps[self.path] = stamp(self.path)
            data = self.get_data(self.path)
        # TileLang reads source through linecache, and must see the text that was compiled.
        provide_source(self.path, io.StringIO(importlib.util.decode_source(data)).readlines())
        return self.source_to_code(data, self.path)


class _UserCodeFinder(importlib.abc.MetaPathFinder):
    """Shipped modules keep the caller's file names, since `T.device_assert` puts them in the key."""

    def __init__(self, roots: Sequence[str]) -> None:
        self._roots = roots

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        stems = [os.path.join(folder, fullname.rpartition(".")[2]) for folder in path or self._roots]
        for stem in stems:
            for file in (os.path.join(stem, "__init__.py"), f"{stem}.py"):
                if file in _shipped:
                    return _spec(fullname, file)
        spec = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            return (
                _spec(fullname, spec.origin)
                if spec.origin.endswith(".py") and not is_installed(spec.origin)
                else spec
            )
        if folders := [stem for stem in stems if any(file.startswith(stem + os.sep) for file in _shipped)]:
            spec = importlib.machinery.ModuleSpec(fullname, None, is_package=True)
            spec.submodule_search_locations = folders
        return spec


def _spec(name: str, file: str) -> importlib.machinery.ModuleSpec:
    spec = importlib.util.spec_from_file_location(name, file, loader=_UserCodeLoader(name, file))
    assert spec is not None
    return spec


def _serve_shipped_data() -> None:
    """Let a module read the shipped files beside it, such as CUDA source, by the caller's names."""
    stock_open = builtins.open

    def open_shipped(
        file: Any, mode: str = "r", buffering: int = -1, encoding: Any = None, *rest: Any, **more: Any
    ) -> Any:
        with contextlib.suppress(TypeError, KeyError):
            if set(mode) <= set("rbt"):
                stream = io.BytesIO(_shipped[os.path.normpath(file)])
                return stream if "b" in mode else io.TextIOWrapper(stream, encoding)
        return stock_open(file, mode, buffering, encoding, *rest, **more)

    builtins.open = io.open = open_shipped
