"""Standard output and error that cannot end a command: work and reports outlive a reader that has left."""

import errno
import io
import os
import sys
from typing import Any


class _SafeStream(io.FileIO):
    """Drops everything from its first failed write on."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        if self.error is None:
            try:
                return super().write(data)
            except OSError as error:
                self.error = error
        return len(data)


def protect() -> None:
    # A closed descriptor's number would go to the next file that is opened, and output with it.
    while (spare := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    for number, name in enumerate(("stdout", "stderr"), 1):
        old = getattr(sys, name)
        if old is getattr(sys, f"__{name}__"):
            new = io.TextIOWrapper(
                io.BufferedWriter(_SafeStream(number, "w", closefd=False)),
                old.encoding if old else "utf-8",
                "backslashreplace",  # an accent in a name must not end a run in an ASCII locale
                line_buffering=bool(old and (old.line_buffering or old.write_through)),
            )
            setattr(sys, name, new)


def fault() -> str | None:
    """Why output that was wanted is lost, as on a full disk. A reader that has left wants no more."""
    sys.stdout.flush()
    outlet = getattr(getattr(sys.stdout, "buffer", None), "raw", None)
    if isinstance(outlet, _SafeStream) and outlet.error and outlet.error.errno != errno.EPIPE:
        return f"Standard output could not be written: {outlet.error.strerror}."
    return None
