"""Waiting for the user to save one of the files that some jobs are made from."""

import time
from collections.abc import Sequence
from pathlib import Path

from tlpool.core import gpus
from tlpool.core.recording import Recorded
from tlpool.core.user_files import stamp
from tlpool.dispatch.calls import Packer, Snapshots
from tlpool.dispatch.executor import JobGroup

_POLL_SECONDS = 0.2


class WatchedFiles:
    def __init__(self, sources: Sequence[Path]) -> None:
        self._stamps = {str(path): stamp(str(path)) for path in sources}

    def follow(self, groups: Sequence[JobGroup]) -> None:
        """Call this before they are built, so that a save during the build counts."""
        snapshots: Snapshots = {}  # the files that a cluster would be sent are those that the jobs use
        packer = Packer(gpus.resolve("cpu"), snapshots)
        for job in (job for group in groups for job in group.jobs):
            if isinstance(job.kernel, Recorded):
                self._stamps |= {path: stamp(path) for path in job.kernel.kernel.request.context.headers}
            else:
                packer.pack(job)
        for snapshot in snapshots.values():
            self._stamps |= {file: snapshot.stamps[file] for file in snapshot.code.files}

    def wait(self) -> list[str]:
        """Returns the files that changed, once they are still again: a save has several steps."""
        before = self._stamps
        while True:
            time.sleep(_POLL_SECONDS)
            last, self._stamps = self._stamps, {path: stamp(path) for path in before}
            if last == self._stamps != before:
                return [path for path in before if before[path] != last[path]]
