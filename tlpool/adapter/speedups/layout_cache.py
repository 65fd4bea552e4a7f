"""Working out each layout's inverse, shape and injectivity once in a lowering.

TileLang does that anew, with fresh analyzers, each time that layout inference tries a candidate.
`layout_cache.cc` stands in for those methods and remembers their results.
"""

import ctypes
import functools
import json
import os
from typing import Any

# The kinds of node in a layout that is plain arithmetic, without their namespaces.
_ARITHMETIC = frozenset(
    [
        "None",
        "bool",
        "int",
        "DataType",
        "String",
        "Array",
        "Map",
        "Layout",
        "Fragment",
        "PartialFragment",
        "Range",
        "Span",
        "SourceName",
        "PrimType",
        "Op",
        "IntImm",
        "Var",
        "SizeVar",
        "Cast",
        "Call",
        "Select",
        "Add",
        "Sub",
        "Mul",
        "Div",
        "Mod",
        "FloorDiv",
        "FloorMod",
        "Min",
        "Max",
        "EQ",
        "NE",
        "LT",
        "LE",
        "GT",
        "GE",
        "And",
        "Or",
        "Not",
    ]
)
_library: ctypes.CDLL | None = None


def install(library: ctypes.CDLL) -> None:
    global _library
    tilelang = ctypes.CDLL("libtilelang.so", os.RTLD_NOLOAD)
    library.install_layout_cache(ctypes.c_void_p(tilelang._handle), ctypes.c_void_p(_check().__chandle__()))
    _library = library


@functools.cache
def _check() -> Any:
    import tvm_ffi
    from tilelang import tvm

    def is_arithmetic(layout: Any) -> bool:
        """To TVM, loads from two buffers of one shape are of equal structure, so only these share results."""
        nodes = json.loads(tvm.ir.save_json(layout))["nodes"]
        return {node["type"].rpartition(".")[2] for node in nodes} <= _ARITHMETIC

    return tvm_ffi.convert(is_arithmetic)


def start() -> None:
    """In the thread that lowers, in a process that lowers one kernel. What it remembers is never freed."""
    if _library:
        _library.start_layout_cache()
