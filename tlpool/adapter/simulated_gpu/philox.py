"""The random numbers that torch's CUDA kernels draw, so that a size drawn after a seed is the real one.

Each thread of a launch has its own Philox 4x32-10 stream, and fills every n-th element from it.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

BLOCK = 256
_WORD = 0xFFFFFFFF
_SCALE = np.float32(2.0**-32)


@dataclass(frozen=True)
class Draw:
    """One launch."""

    seed: int
    offset: int
    count: int
    max_threads: int
    is_wide: bool = False  # each number has 64 bits

    @property
    def _threads(self) -> int:
        return min(self.max_threads, -(-self.count // BLOCK) * BLOCK)

    @property
    def rounds(self) -> int:
        return -(-self.count // (self._threads * (2 if self.is_wide else 4))) if self.count else 0

    def integers(self) -> Any:
        words = self._words()
        return self._in_order((words[:, 0::2] << np.uint64(32)) | words[:, 1::2] if self.is_wide else words)

    def uniform(self) -> Any:
        """In (0, 1]."""
        return self._in_order(_unit(self._words()))

    def normal(self) -> Any:
        unit = _unit(self._words())
        radius, angle = np.sqrt(-2 * np.log(unit[:, 0::2])), unit[:, 1::2] * np.float32(2 * math.pi)
        unit[:, 0::2], unit[:, 1::2] = radius * np.sin(angle), radius * np.cos(angle)
        return self._in_order(unit)

    def _words(self) -> Any:
        """By round, word and thread."""
        threads = np.arange(self._threads, dtype=np.uint64)
        return np.stack([words(self.seed, self.offset // 4 + each, threads) for each in range(self.rounds)])

    def _in_order(self, drawn: Any) -> Any:
        return drawn.reshape(-1)[: self.count]


def words(seed: int, counter: int, threads: Any) -> Any:
    """The four 32-bit words that each of these threads draws at that point of its stream."""
    low, half = np.uint64(_WORD), np.uint64(32)
    a, b = np.full_like(threads, counter & _WORD), np.full_like(threads, counter >> 32)
    c, d = threads & low, threads >> half
    key = seed & _WORD, seed >> 32 & _WORD
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b = (second >> half) ^ b ^ np.uint64(key[0]), second & low
        c, d = (first >> half) ^ d ^ np.uint64(key[1]), first & low
        key = (key[0] + 0x9E3779B9) & _WORD, (key[1] + 0xBB67AE85) & _WORD
    return np.stack([a, b, c, d])


def permutation_bits(count: int) -> int:
    """`randperm` sorts keys that are just long enough to have no tie nine times in ten."""
    return min(64, math.ceil(math.log2(count - (6 * count * count + 1) / (12 * math.log(0.9)))))


def permutation(keys: Draw, tie_offset: int) -> Any:
    bits = permutation_bits(keys.count)
    width = 32 if bits <= 32 else 64
    drawn = keys.integers() % np.uint64((1 << width) - 1)
    if bits < width:  # the sort looks at the low bits, which the signed range leaves as they are
        drawn &= np.uint64((1 << bits) - 1)
    order = np.argsort(drawn, kind="stable")
    _, starts, sizes = np.unique(drawn[order], return_index=True, return_counts=True)
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        thread = np.array([start], dtype=np.uint64)
        for drawn_so_far, last in enumerate(range(size - 1, 0, -1)):
            counter, word = divmod(tie_offset + drawn_so_far, 4)
            pair = [start + last, start + int(words(keys.seed, counter, thread)[word, 0]) % (last + 1)]
            order[pair] = order[pair[::-1]]
    return order


def _unit(drawn: Any) -> Any:
    return (drawn * 2.0**-32).astype(np.float32) + _SCALE / np.float32(2)
