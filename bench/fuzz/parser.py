"""What the runner needs of each parser."""

import re
from collections.abc import Mapping
from pathlib import Path
from random import Random
from typing import Protocol

SAMPLES = Path(__file__).parents[2] / "tests" / "samples"
ACCEPTED = "accepted"
# The parser's scratch folder, by a name that is the same in every run, so that a saved input can hold it.
HERE = Path("/proc/self/cwd")


class Parser(Protocol):
    """It is made in a process of its own, whose working folder is empty."""

    files: tuple[str, ...]  # below tlpool/: those whose lines are counted
    seeds: list[bytes]  # valid inputs

    def mutated(self, chance: Random) -> bytes: ...

    def feed(self, data: bytes) -> str:
        """Returns what became of the input. Any exception is a violation."""


def refusal(error: object, documented: Mapping[str, str]) -> str:
    """`documented` has a pattern for each message that the parser may give, by a name for it."""
    for name, pattern in documented.items():
        if re.search(pattern, str(error), re.S):
            return f"refused: {name}"
    raise AssertionError(f"an error that is not documented: {str(error)[:300]!a}")
