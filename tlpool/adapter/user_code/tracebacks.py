"""Exceptions as text: the cause on the first line, then where it happened."""

import os
import traceback
from pathlib import Path

_OURS = f"{Path(__file__).parents[2]}{os.sep}"
_MAX_LINES = 40
_MAX_WIDTH = 1000


def explain(error: BaseException) -> str:
    message = str(error).strip()
    # TileLang prints the whole source before a compiler's complaint.
    message = message.rpartition("Compilation error:")[2].strip() or message
    lines = [line[:_MAX_WIDTH] for line in f"{type(error).__name__}: {message}".splitlines()[:_MAX_LINES]]
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename.endswith((".py", ">"))
        and not frame.filename.startswith(("<unknown>", _OURS, "<frozen"))
    ]
    # The user's own frames say the most, and TileLang's only say how it got there.
    users = [frame for frame in frames if f"{os.sep}tilelang{os.sep}" not in frame.filename]
    places = [
        f"  {frame.filename}:{frame.lineno} in {frame.name}: {frame.line}" for frame in users or frames[-3:]
    ]
    return "\n".join([*lines, *places[-_MAX_LINES:]])
