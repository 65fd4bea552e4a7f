"""Telling the program's own exceptions from tlpool's. A signal handler can raise one anywhere."""

import inspect
import itertools
import traceback


def pass_on(error: BaseException | None) -> None:
    """Raise the error, or its cause, if it came from a signal handler, as an alarm's does."""
    while error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        for interrupted, frame in itertools.pairwise(frames):
            names, rest, _, values = inspect.getargvalues(frame)
            given = (*map(values.get, names), *(values.get(rest) or () if rest else ()))
            if any(value is interrupted for value in given):  # only a handler is given its caller's frame
                raise error from error.__cause__
        error = error.__cause__
