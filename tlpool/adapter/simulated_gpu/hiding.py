"""Keeping this machine's own GPUs hidden from a program that chooses among them."""

import functools
import os
from typing import Any

_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


@functools.cache
def install() -> None:
    """`os.environ` keeps what the program sets, while native code goes on reading an empty list."""
    putenv, unsetenv = os.putenv, os.unsetenv

    def put(name: Any, value: Any, /) -> None:
        putenv(name, "" if os.fsdecode(name) in _VARIABLES else value)

    def unset(name: Any, /) -> None:
        if os.fsdecode(name) not in _VARIABLES:
            unsetenv(name)

    for name in _VARIABLES:
        putenv(name, "")
    os.putenv, os.unsetenv = put, unset
