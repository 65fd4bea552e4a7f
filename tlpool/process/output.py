"""What a worker keeps of a process's output."""

import asyncio
import contextlib
import os
import re
from pathlib import Path

MAX_LOG_BYTES = 64 << 10
_STACK = re.compile(
    r"^(?:Fatal Python error: .*\n\n)?(?:(?:Current thread|Thread) 0x.*\n(?:  .*\n)*\n?)+(?:Extension.*\n)?",
    re.M,
)


class Output:
    """A pipe for a process's output. Only the end is kept, however much is printed."""

    def __init__(self) -> None:
        self._pipe, self.write_end = os.pipe()
        os.set_blocking(self._pipe, False)
        self._tail = b""
        self._dropped = 0
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    def take(self) -> str:
        self._read()
        note = f"[{self._dropped:,} earlier bytes were dropped]\n" if self._dropped else ""
        text, self._tail, self._dropped = self._tail.decode(errors="replace"), b"", 0
        return note + text

    def peek(self) -> str:
        self._read()
        return self._tail.decode(errors="replace")

    def take_stack(self) -> str:
        """Cut faulthandler's dump out of the output, and keep the frames that are not tlpool's."""
        text = self.peek()
        dumps = _STACK.findall(text)
        if not dumps:
            return ""
        self._tail = text.replace(dumps[-1], "").encode()
        lines = dumps[-1].rpartition("Current thread")[2].splitlines()
        ours = f"{Path(__file__).parents[1]}{os.sep}"
        frames = [
            line for line in lines if line.startswith("  File") and ours not in line and "<frozen" not in line
        ]
        return "\n".join(["", "Python stack, most recent call first:", *frames[:30]])

    def close(self) -> None:
        if self._pipe >= 0:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._pipe = -1

    def _read(self) -> None:
        with contextlib.suppress(OSError):
            data = self._tail + (chunk := os.read(self._pipe, 1 << 20))
            self._tail = data[-MAX_LOG_BYTES:]
            self._dropped += len(data) - len(self._tail)
            if not chunk:
                self.close()
