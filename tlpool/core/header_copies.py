"""Copies of files that were sent to a worker, and pointing a compiler at them.

A file's copy is at its own absolute path below one folder, so relative includes work as they are.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from tlpool.core import headers

VARIABLE = "TLPOOL_HEADER_COPIES"  # tells the child that lowers a kernel

_ABSOLUTE_INCLUDE = re.compile(
    r"""(#[ \t]*(?:include(?:_next)?|define[ \t]+\w+)[ \t]*["<])(/[^">\n]+)(?=[">])"""
)
_ABSOLUTE_WORD = re.compile(r"""(?:^|(?<==)|(?<==["<]))/[^">]+""")


class HeaderCopies(msgspec.Struct, frozen=True):
    root: str
    cwd: str  # the caller's, which this machine need not have

    @classmethod
    def given(cls) -> "HeaderCopies | None":
        return msgspec.json.decode(text, type=cls) if (text := os.environ.get(VARIABLE)) else None

    def environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}

    def write(self, files: Mapping[str, bytes]) -> None:
        if os.path.exists(self.root):
            return

        def relocate(include: re.Match[str]) -> str:
            is_sent = os.path.normpath(include[2]) in files
            return include[1] + (self.root + self._whole(include[2]) if is_sent else include[2])

        with tempfile.TemporaryDirectory(dir=os.path.dirname(self.root)) as staged:
            for file, data in files.items():
                copy = Path(staged + self._whole(file))
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(os.fsencode(_ABSOLUTE_INCLUDE.sub(relocate, os.fsdecode(data))))
                with contextlib.suppress(OSError):  # `#pragma once` knows a twin by its text and its time
                    os.utime(copy, (time := os.path.getmtime(file), time))
            os.rename(staged, self.root)  # a full disk must not leave half of them

    def flags(self, words: Sequence[str]) -> list[str]:
        """The copies are searched first, and a shared file system may have more."""
        after = [f"-I{copy}" for folder in headers.search_path() if (copy := self._copy(folder))]

        def relocate(flag: str, path: str) -> str:
            if (copy := self._copy(path)) and os.path.isdir(copy) and os.path.isdir(self._whole(path)):
                after.extend([f"-I{self._whole(path)}"] if flag == "-I" else [flag, self._whole(path)])
            return copy or path

        words = headers.with_paths(words, relocate)
        return [_ABSOLUTE_WORD.sub(lambda at: self._copy(at[0]) or at[0], word) for word in words] + after

    def source(self, text: str) -> str:
        return _ABSOLUTE_INCLUDE.sub(lambda at: at[1] + (self._copy(at[2]) or at[2]), text)

    def _copy(self, path: str) -> str | None:
        copy = self.root + self._whole(path)
        return copy if os.path.exists(copy) else None

    def _whole(self, path: str) -> str:
        """Absolute and without `..`, so that no path leads out of the root."""
        return os.path.normpath(os.path.join(os.sep, self.cwd, path))
