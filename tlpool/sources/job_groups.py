"""The files that `warm` and `check` take, sweeps and recordings, as jobs by GPU type."""

import glob
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from tlpool import jobs
from tlpool.core import gpus, recording
from tlpool.dispatch.calls import check_files
from tlpool.dispatch.executor import JobGroup
from tlpool.dispatch.unbuildable import tuner_of
from tlpool.errors import SetupError, log
from tlpool.results import Result, Status
from tlpool.sources import edits, project, sweep


class _RecordedJob(jobs.Job):
    def __str__(self) -> str:
        return str(self.kernel)


class _LostRecords(jobs.Job):
    def __str__(self) -> str:
        return f"the rest of {self.kernel.name}"


def read(paths: Sequence[Path], gpu_names: Sequence[str], for_this_machine: bool = False) -> list[JobGroup]:
    """All bad input is refused here, before any work starts.

    A sweep that names no GPU type gets the project's, unless its kernels are `for_this_machine`.
    """

    def unnamed() -> list[gpus.Profile]:
        return [gpus.default()] if for_this_machine else project.gpus().value

    flagged = [gpus.resolve(name) for name in gpu_names]
    recordings = {path: recording.salvage(path, flagged) for path in paths if recording.is_recording(path)}
    sweeps = [sweep.read(path) for path in paths if path not in recordings]
    types = [gpus.distinct(flagged or each.profiles() or unnamed()) for each in sweeps]
    jobs.check_count(sum(each.size() * len(its) for each, its in zip(sweeps, types, strict=True)))
    check_files(kernel.cases[0] for each in sweeps for kernel in each.kernels)
    groups = []
    for each, its in zip(sweeps, types, strict=True):
        listed = each.jobs()
        groups += [JobGroup(listed, gpu, each.timeout) for gpu in its]
    for path, (kernels, damage) in recordings.items():
        for warning in edits.warnings(path, kernels):
            log.warning(warning)
        groups += of_recorded(path, kernels)
        if damage:
            rest = Result(job=_LostRecords(path), gpu=groups[-1].gpu.name, status=Status.FAILED, error=damage)
            groups[-1] = replace(groups[-1], lost=rest)
    return groups


def matching(groups: Sequence[JobGroup], patterns: Sequence[str]) -> list[JobGroup]:
    """The jobs whose names hold any of the patterns, in any case. `*` stands for any text."""
    if not patterns:
        return list(groups)
    # Brackets are in jobs' names, so they stand for themselves.
    globs = [f"*{'*'.join(map(glob.escape, pattern.lower().split('*')))}*" for pattern in patterns]

    def picked(group: JobGroup) -> list[jobs.Job]:
        return [job for job in group.jobs if any(fnmatchcase(str(job).lower(), each) for each in globs)]

    kept = [replace(group, jobs=picked(group)) for group in groups]
    if not any(group.jobs for group in kept):
        named = " or ".join(map(repr, patterns))
        raise SetupError(f"No job's name matches -k {named}. The first is named {groups[0].jobs[0]}.")
    return [group for group in kept if group.jobs or group.lost]


def of_recorded(path: Path, kernels: Sequence[recording.RecordedKernel]) -> list[JobGroup]:
    """A group for each GPU type among some kernels of the recording at `path`."""
    return [
        JobGroup([_RecordedJob(recording.Recorded(path, k)) for k in kernels if k.gpu.name == name], gpu)
        for name, gpu in {kernel.gpu.name: kernel.gpu for kernel in kernels}.items()
    ]


def losses(groups: Sequence[JobGroup]) -> list[Result]:
    """To go among the results, so that no count, report or exit status calls a damaged recording done."""
    return [group.lost for group in groups if group.lost]


def all_well(results: Sequence[Result]) -> bool:
    is_excused = excused(results)
    return all(result.ok or is_excused(result) for result in results)


def excused(results: Sequence[Result]) -> Callable[[Result], bool]:
    """As in a job, one good config excuses the others of its recorded `@autotune` call."""
    tuners = {tuner_of(result) for result in results if result.ok} - {None}
    return lambda result: result.status is Status.FAILED and tuner_of(result) in tuners
