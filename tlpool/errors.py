"""The two exceptions that callers see, the logger for warnings, and the wording that errors share."""

import contextlib
import difflib
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

log = logging.getLogger("tlpool")


class SetupError(ValueError):
    """The input is bad, or the machine or cluster cannot do the work. Its message says what to do."""


class JobsFailed(RuntimeError):
    """A kernel that you need was not built. `Report.raise_for_failures` and `load` raise it."""


def nearest(word: str, choices: Iterable[str]) -> str:
    """A hint to append to an "unknown name" message; empty when nothing is close."""
    spellings = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), spellings, n=1, cutoff=0.5)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


@contextlib.contextmanager
def errors_named(path: Path) -> Iterator[None]:
    """A failure to read or write the user's file is bad input."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}.") from None
