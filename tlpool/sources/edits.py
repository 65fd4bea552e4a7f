"""What has been edited on this machine since a recording was made."""

import functools
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from tlpool.core import headers, source_files
from tlpool.core.recording import RecordedKernel
from tlpool.wording import counted


def warnings(path: Path, kernels: Sequence[RecordedKernel]) -> Iterator[str]:
    """One for each file. A file that is absent has not changed."""
    changed = functools.cache(lambda file: source_files.changed(file, path))
    edited = Counter(filter(None, (changed(file) for kernel in kernels for file in kernel.source_files)))
    for file, count in edited.items():
        yield (
            f"{file} has changed since {path} recorded {counted(count, 'kernel')} from it, so the program "
            "may now ask for others. Record it again, with --replace to drop the old ones."
        )
    noted = dict.fromkeys(each for kernel in kernels for each in kernel.request.context.headers.items())
    differing = (os.path.abspath(file) for file, then in noted if headers.digest(file) not in (None, then))
    for file in dict.fromkeys(differing):
        yield (
            f"The header {file} has changed since {path} was recorded. Kernels are built and checked with "
            "it as it is here. Record the program again for machines that lack it."
        )
