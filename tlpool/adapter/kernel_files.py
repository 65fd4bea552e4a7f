"""Which Python files define a kernel. No release of TileLang says so in one place for every form."""

import contextlib
import inspect
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

from tlpool.core.request import Request

_SPAN_FILE = re.compile(rb'SourceName",\s*"data":\s*("(?:[^"\\]|\\.)*+")')

_by_key: dict[str, tuple[str, ...]] = {}


def note(key: str, func: Any) -> None:
    """While TileLang makes the key, since the jit function that asks is then on the stack."""
    functions = (inspect.unwrap(getattr(each, "orig_func", None) or each) for each in (func, *_on_stack()))
    _by_key[key] = tuple({each.__code__.co_filename for each in functions if inspect.isfunction(each)})


def of(request: Request) -> set[str]:
    """Where the TIR has spans, they add the files of its macros. TileLang's version stands for its own."""
    files = set(_by_key.get(request.key, ()))
    with contextlib.suppress(ValueError):
        files.update(map(json.loads, _SPAN_FILE.findall(zlib.decompress(request.tir))))
    stock = tuple(os.path.join(folder, "") for folder in sys.modules["tilelang"].__path__)
    return {file for file in files if not file.startswith(stock)}


def _on_stack() -> Iterator[Any]:
    """What TileLang's frames hold of the kernel, up to the user's call."""
    frame = inspect.currentframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(("tilelang.", "tlpool.")):
        if module == "tilelang.jit":
            yield frame.f_locals.get("func")
            yield getattr(frame.f_locals.get("self"), "func", None)
        frame = frame.f_back
