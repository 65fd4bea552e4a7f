"""Which lines of a parser the inputs reach, among those of the functions that they enter."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType

import tlpool


class Lines:
    def __init__(self, files: Sequence[str]) -> None:
        self._names = {str(Path(tlpool.__file__).parent / file): file for file in files}
        self._unseen: dict[CodeType, set[int]] = {}

    @contextlib.contextmanager
    def traced(self) -> Iterator[None]:
        sys.settrace(self._call)
        try:
            yield
        finally:
            sys.settrace(None)

    def by_file(self) -> dict[str, tuple[int, list[int]]]:
        """How many were reached, and the numbers of the others."""
        found = {}
        for path, name in self._names.items():
            entered = [code for code in self._unseen if code.co_filename == path]
            every = set().union(*map(_lines_of, entered))
            reached = set().union(*(_lines_of(code) - self._unseen[code] for code in entered))
            found[name] = len(reached), sorted(every - reached)
        return found

    def _call(self, frame: FrameType, *_: object) -> object:
        if (code := frame.f_code).co_filename not in self._names:
            return None
        if code not in self._unseen:
            self._unseen[code] = _lines_of(code)
        return self._line if self._unseen[code] else None

    def _line(self, frame: FrameType, *_: object) -> object:
        self._unseen[frame.f_code].discard(frame.f_lineno)
        return self._line


def _lines_of(code: CodeType) -> set[int]:
    return {line for *_, line in code.co_lines() if line and line != code.co_firstlineno}
