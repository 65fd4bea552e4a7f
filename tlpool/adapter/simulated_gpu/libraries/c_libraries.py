"""Answering in Python for a C library that a program loads with ctypes."""

import ctypes
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tlpool.adapter.simulated_gpu import device

SUCCESS = 0


@dataclass(frozen=True)
class CLibrary:
    """Each function takes its arguments as machine words, and returns a status, or None for success."""

    stem: str  # of its file name
    prefix: str  # of its functions' names
    functions: Mapping[str, Callable[..., int | None]]
    not_supported: int  # the status of a refusal
    is_driver: bool  # the real one would reach this machine's cards, so it is not loaded


def install(libraries: Sequence[CLibrary]) -> None:
    def named(path: Any) -> CLibrary | None:
        stem = os.path.basename(os.fsdecode(path or "")).partition(".so")[0]
        return next((library for library in libraries if library.stem == stem), None)

    # Not CDLL.__init__, which TileLang replaces and puts back while it is imported.
    dlopen, look_up = vars(ctypes)["_dlopen"], ctypes.CDLL.__getitem__

    def load(path: Any, *mode: int) -> Any:
        library = named(path)
        if library is None:
            return dlopen(path, *mode)
        try:
            return dlopen(None if library.is_driver else path, *mode)
        except OSError:
            if os.path.dirname(path):  # the program is trying one place after another
                raise
            return dlopen(None)

    def function(handle: ctypes.CDLL, name: Any) -> Any:
        library = named(handle._name)
        if library is None or not str(name).startswith(library.prefix):
            return look_up(handle, name)
        # As the library's own kind of pointer, on which the program may set `argtypes` and `restype`.
        pointer: Any = ctypes.cast(_callback(library, name), handle._FuncPtr)
        pointer.__name__ = name
        return pointer

    vars(ctypes)["_dlopen"] = load
    ctypes.CDLL.__getitem__ = function  # type: ignore[method-assign]


def _callback(library: CLibrary, name: str) -> Any:
    answer = library.functions.get(name) or library.functions.get(re.sub(r"_v\d$", "", name))

    def call(*words: int) -> int:
        try:
            if answer is None:
                device.needs_a_card(f"{name}()")()
            return answer(*words) or SUCCESS
        except device.Unanswered:  # it is noted, and no exception can cross C
            return library.not_supported

    count = answer.__code__.co_argcount if answer else 0
    return ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * count)(call)


def as_int(word: int) -> int:
    """The upper half of a word that carries a C int is undefined."""
    return ctypes.c_int(word).value


def put_int(address: int, value: int) -> None:
    ctypes.c_int.from_address(address).value = value


def put_sizes(address: int, *values: int) -> None:
    (ctypes.c_uint64 * len(values)).from_address(address)[:] = list(values)


def put_text(address: int, room: int, text: str) -> None:
    data = text.encode()[: as_int(room) - 1] + b"\0"
    ctypes.memmove(address, data, len(data))


def text_function(text: str) -> Callable[[], int]:
    """One that returns a C string."""
    buffer = ctypes.create_string_buffer(text.encode())
    return lambda: ctypes.addressof(buffer)
