"""Working out each layout's inverse, shape and injectivity once in a lowering.

TileLang does that anew, with fresh analyzers, each time that layout inference tries a candidate.
`layout_cache.cc` stands in for those methods and remembers their results.
"""

import ctypes
import os

_library: ctypes.CDLL | None = None


def install(library: ctypes.CDLL) -> None:
    global _library
    tilelang = ctypes.CDLL("libtilelang.so", os.RTLD_NOLOAD)
    library.install_layout_cache(ctypes.c_void_p(tilelang._handle))
    _library = library


def start() -> None:
    """In the thread that lowers, in a process that lowers one kernel. What it remembers is never freed."""
    if _library:
        _library.start_layout_cache()
