"""Whether the scratch disk has room. What fails while it has none is not to blame, and is done again."""

import asyncio
import contextlib
import math
import os
import re
import tempfile
import time
from pathlib import Path

from tlpool.process import limits

ENOUGH_BYTES = 64 << 20  # above what a failed compile takes, and has given back by the time that it ends
ENOUGH_FILES = 256
_POLL_SECONDS = 0.2
_FULL = re.compile(r"No space left on device|Disk quota exceeded|(output of \S+|\.cubin|\.so) was cut short")


class DiskSpace:
    def __init__(self, scratch: Path) -> None:
        self._scratch = scratch
        self.advice = f"Free some space on the disk of {scratch.parent}, or set TMPDIR to another."
        self._short_at = -math.inf
        self._waits_until = self._lacked_at = -math.inf

    def look(self) -> bool:
        with contextlib.suppress(OSError):
            disk = os.statvfs(self._scratch)
            blocks = min(
                ENOUGH_BYTES // max(disk.f_frsize, 1), disk.f_blocks // 4
            )  # a small disk is not full
            if disk.f_bavail < blocks or disk.f_favail < min(ENOUGH_FILES, disk.f_files // 4):
                self._short_at = time.monotonic()
                return False
        return True

    def explains(self, error: str, since: float) -> bool:
        """Compilers that cannot write do not all say so."""
        self.look()
        return self._short_at >= since or bool(_FULL.search(error))

    async def wait(self) -> bool:
        """Whether there is room again. Tasks share one wait, so a disk that stays full fails them fast."""
        while not (self.look() and self._can_write()):
            now, deadline = time.monotonic(), limits.silence_seconds()
            if now - self._lacked_at > deadline + 2 * _POLL_SECONDS:  # a new spell
                self._waits_until = now + deadline
            self._lacked_at = now
            if now > self._waits_until:
                return False
            await asyncio.sleep(_POLL_SECONDS)
        self._lacked_at = -math.inf
        return True

    def _can_write(self) -> bool:
        """A quota shows in no other way."""
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=self._scratch) as file:
            file.write(bytes(1 << 16))
            file.flush()
            return True
        return False
