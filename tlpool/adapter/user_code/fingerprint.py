"""A digest of a user's function, so that an edit to it voids what it gave: saved trials, or a binary.

It follows what the code names, not whole files: a longer list of configs beside it changes nothing.
"""

import contextlib
import functools
import hashlib
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

from tlpool.adapter.user_code import functions
from tlpool.core.user_files import is_installed


def of(*things: Any, files: bool = False) -> str:
    """With `files`, a string or a path that names a file stands for its contents too."""
    digest = hashlib.sha256()
    for part in _parts(things, {}, files):
        digest.update(part if isinstance(part, bytes) else ascii(part).encode())
    return digest.hexdigest()


def _parts(thing: Any, seen: dict[int, Any], files: bool) -> Iterator[object]:
    if files and isinstance(thing, str | os.PathLike) and os.path.isfile(thing):
        with contextlib.suppress(OSError), open(thing, "rb") as file:
            yield hashlib.file_digest(file, "sha256").digest()
    if thing is None or isinstance(thing, str | bytes | int | float | complex):
        yield repr(thing)
        return
    if id(thing) in seen:
        return
    seen[id(thing)] = thing  # held, or its id could be used again
    yield type(thing).__qualname__
    torch = sys.modules.get("torch")
    if torch and isinstance(thing, torch.Tensor):
        yield f"{thing.dtype}{thing.shape}{thing.stride()}"
        if not thing.is_meta:
            yield thing.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return
    for inner in _contents(thing):
        yield from _parts(inner, seen, files)


def _contents(thing: Any) -> list[Any]:
    match thing:
        case list() | tuple():
            return [len(thing), *thing]
        case set() | frozenset():
            return sorted(thing, key=repr)
        case dict():
            return list(thing.items())
        case functools.partial():
            return [thing.func, thing.args, thing.keywords]
        case types.MethodType():
            return [thing.__func__, thing.__self__]
        case types.CodeType():
            return [thing.co_code, thing.co_consts, thing.co_names]
        case types.FunctionType() if not is_installed(thing.__code__.co_filename):
            cells = functions.cells(thing)
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, cells, _globals_of(thing)]
        case type() if functions.is_own(sys.modules.get(thing.__module__)):
            return [thing.__bases__, [item for item in vars(thing).items() if item[0] != "__module__"]]
        case types.FunctionType() | types.ModuleType() | type():
            return [getattr(thing, "__qualname__", thing.__name__), vars(thing).get("__wrapped__")]
        case staticmethod() | classmethod():
            return [thing.__func__]
    state = getattr(thing, "__dict__", {})
    if type(thing).__module__.startswith("tilelang."):  # a kernel function also holds what it has compiled
        return functions.decorated(thing) or [str(state.get("prim_func", thing))]
    if "__wrapped__" in state or functions.is_own(sys.modules.get(type(thing).__module__)):
        return [type(thing), state]
    return [repr(thing).partition(" at 0x")[0]]


def _globals_of(function: types.FunctionType) -> list[tuple[str, Any]]:
    """The globals that a function names, also as attributes of the user's other modules."""
    names, spaces, found = functions.names(function.__code__), [function.__globals__], []
    for space in spaces:
        for name in sorted(names & space.keys()):
            found.append((name, value := space[name]))
            if functions.is_own(value) and not any(vars(value) is other for other in spaces):
                spaces.append(vars(value))
    return found
