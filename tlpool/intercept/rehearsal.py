"""A rehearsal: a command runs under a simulated GPU, and its kernels are handed on to be built meanwhile."""

import contextlib
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from tlpool.core import recording
from tlpool.core.gpus import Profile
from tlpool.dispatch.executor import JobGroup
from tlpool.errors import SetupError
from tlpool.intercept import launch, recorder
from tlpool.process import scratch, system, tree
from tlpool.process.coverage import Coverage, Rehearsed
from tlpool.process.session import Notice
from tlpool.sources import job_groups

_POLL_SECONDS = 0.2


class Rehearsal:
    """A context manager, which starts the command and leaves none of its processes."""

    def __init__(
        self,
        command: Sequence[str],
        gpu: Profile,
        env: Mapping[str, str],
        processes: int | None,
        **streams: Any,
    ) -> None:
        self._gpu = gpu
        self.last_progress = time.monotonic()
        with contextlib.ExitStack() as held:
            folder = held.enter_context(scratch.guarded())
            self._output = folder / "kernels.tlrec"
            session = recorder.new_session(
                self._output, gpu, folder, is_rehearsal=True, processes=processes or 0
            )
            self._journal = held.enter_context(session)
            self.journal_file = Path(self._journal.session.journal)
            settings = {**env, **self._journal.session.environment(), tree.MARK: folder.name}
            self._program = launch.start(command, settings, system.die_with_parent, **streams)
            self._held = held.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self.stop()

    @property
    def has_begun(self) -> bool:
        """Whether it is past its imports, which show no progress."""
        return bool(self._journal.heard[Notice.COVERAGE])

    def stop(self) -> None:
        if self._program.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                launch.end_all(self._program)

    def follow(self, submit: Callable[[list[JobGroup]], object], warn: Callable[[str], None]) -> Rehearsed:
        """Submit each kernel that the command asks for, until it ends."""
        reader, seen = recording.RecordingReader(self._output), set[object]()
        status = None
        while status is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = self._program.wait(_POLL_SECONDS)
            for kind, text in self._journal.unread():
                self.last_progress = time.monotonic()
                if kind is Notice.WARNING:
                    warn(text)
                elif kind is Notice.FATAL:
                    raise SetupError(text)
            if kernels := [each for each in reader.unread() if each.identity() not in seen]:
                seen.update(each.identity() for each in kernels)
                submit(_groups(kernels))
        heard = self._journal.heard
        return Rehearsed(
            self._gpu.name, Coverage.of(heard[Notice.COVERAGE], status), list(heard[Notice.ERROR])
        )


def _groups(kernels: Sequence[recording.RecordedKernel]) -> list[JobGroup]:
    """Each kernel is named after its source file, since the user never sees the recording."""
    by_file = defaultdict(list)
    for kernel in kernels:
        by_file[min((each.path for each in kernel.source_files), default="program")].append(kernel)
    return [group for file, its in by_file.items() for group in job_groups.of_recorded(Path(file), its)]
