"""A rehearsal: a command runs under a simulated GPU, and the pool builds its kernels meanwhile."""

import contextlib
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tlpool.core import recording
from tlpool.core.gpus import Profile
from tlpool.dispatch.executor import Executor, JobGroup
from tlpool.dispatch.job_state import JobFuture
from tlpool.errors import SetupError, log
from tlpool.intercept import launch, recorder
from tlpool.process import system
from tlpool.process.coverage import Coverage, Rehearsed
from tlpool.process.session import Notice
from tlpool.sources import job_groups

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Rehearsal:
    command: Sequence[str]
    executor: Executor
    output: Path  # the recording through which the kernels come
    timeout: float | None
    processes: int | None
    on_submit: Callable[[JobFuture], None]

    def run(self, gpu: Profile) -> Rehearsed:
        """Returns when the command has ended. Its kernels may still be building."""
        reader, seen = recording.RecordingReader(self.output), set[object]()
        reader.unread()  # those of the GPU types before this one
        cache = {"TILELANG_CACHE_DIR": os.pathsep.join(map(str, self.executor.cache.roots))}
        session = recorder.new_session(self.output, gpu, is_rehearsal=True, processes=self.processes or 0)
        with session as journal:
            program = launch.start(
                self.command, cache | journal.session.environment(), system.die_with_parent
            )
            try:
                while True:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        program.wait(_POLL_SECONDS)
                    for kind, text in journal.unread():
                        if kind is Notice.WARNING:
                            log.warning(text)
                        elif kind is Notice.FATAL:
                            raise SetupError(text)
                    kernels = [each for each in reader.unread() if each.identity() not in seen]
                    seen.update(each.identity() for each in kernels)
                    for future in self.executor.submit(_groups(kernels), self.timeout):
                        self.on_submit(future)
                    if program.returncode is not None:
                        break
            finally:
                if program.poll() is None:
                    launch.end_all(program)
        coverage = Coverage.of(journal.heard[Notice.COVERAGE], program.returncode)
        return Rehearsed(gpu.name, coverage, list(journal.heard[Notice.ERROR]))


def _groups(kernels: Sequence[recording.RecordedKernel]) -> list[JobGroup]:
    """Each kernel is named after its source file, since the user never sees the recording."""
    by_file = defaultdict(list)
    for kernel in kernels:
        by_file[min((each.path for each in kernel.source_files), default="program")].append(kernel)
    return [group for file, its in by_file.items() for group in job_groups.of_recorded(Path(file), its)]
