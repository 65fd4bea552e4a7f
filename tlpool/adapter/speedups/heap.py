"""Fewer page faults in a forked child.

Lowering makes and frees Z3 contexts of some 16 MB each. In a new process, faulting those in a
page at a time is a tenth of the work.
"""

import ctypes
import mmap

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_FROM_HEAP = 32 << 20  # glibc's own limit
_RESERVE_BLOCKS = 6
_HUGE_PAGE = 2 << 20

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


def keep_small() -> None:
    """In a parent: give large blocks back, or children would reuse them and copy each page."""
    _libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def reserve() -> None:
    """In a child: serve large blocks from the heap, and extend it with huge pages. None is touched yet."""
    _libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
    _libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    size = _LARGEST_FROM_HEAP - _HUGE_PAGE
    blocks = [_libc.malloc(size) for _ in range(_RESERVE_BLOCKS)]
    for block in filter(None, blocks):
        start = block - block % mmap.PAGESIZE
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size + mmap.PAGESIZE), mmap.MADV_HUGEPAGE)
    for block in reversed(blocks):
        _libc.free(ctypes.c_void_p(block))
