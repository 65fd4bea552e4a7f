"""Telling the program's own code from the libraries that it calls."""

import sys
from types import FrameType

_PASSED_THROUGH = (
    "tlpool",
    "torch",
    "tilelang",
    "triton",
    "numpy",
    "_pytest",
    "pluggy",
    *sys.stdlib_module_names,
)


def is_the_programs(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _PASSED_THROUGH
