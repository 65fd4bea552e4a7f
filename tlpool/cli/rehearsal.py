"""`tlpool warm -- COMMAND`."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tlpool.cli import coverage, display, record
from tlpool.errors import SetupError, log

if TYPE_CHECKING:
    from tlpool.pool import Pool
    from tlpool.process.coverage import Rehearsed
    from tlpool.results import Result

_STOPPED_EARLY = 3
_MAX_GAPS_SHOWN = 20


def warm(
    command: Sequence[str],
    gpu: Sequence[str],
    open_pool: Callable[..., "Pool"],
    timeout: float | None,
    workers: int | None,
) -> tuple[list["Result"], list["Rehearsed"], int]:
    """Returns a result for each kernel, how far each run got, and the exit status."""
    from concurrent.futures import as_completed

    from tlpool.dispatch import unbuildable
    from tlpool.dispatch.job_state import JobFuture
    from tlpool.intercept.rehearsal import Rehearsal
    from tlpool.pool import executor_of
    from tlpool.sources import project
    from tlpool.sources.job_groups import all_well

    profiles = record.resolved(gpu) or project.gpus().value
    futures: list[JobFuture] = []
    runs: list[Rehearsed] = []
    status = 0
    try:
        with open_pool(profiles) as pool:
            executor = executor_of(pool)
            cache = {"TILELANG_CACHE_DIR": os.pathsep.join(map(str, executor.cache.roots))}
            for profile in profiles:
                with Rehearsal(command, profile, cache, workers) as rehearsal:
                    runs.append(
                        rehearsal.follow(
                            lambda groups: futures.extend(executor.submit(groups, timeout)), log.warning
                        )
                    )
            with display.progress(len(futures)) as show:  # until now the terminal was the program's
                for result in (future.result() for future in as_completed(futures)):
                    show(result.status, f"{result.status} {result.job} for {result.gpu}")
            unbuildable.note(executor.cache, [future.outcome() for future in futures])
    except KeyboardInterrupt:
        status = 130
    results = [future.outcome() for future in futures]
    for run in runs:
        _summarize(run)
    is_whole = all(run.is_whole for run in runs)
    if is_whole and not results and not status:
        raise SetupError(
            "Nothing was built: the program asked TileLang for no kernel. Its processes must keep "
            "PYTHONPATH, and run Python without -E, -I or -S."
        )
    if not results and not status and any(run.coverage.stops for run in runs):
        # CI may accept a rehearsal that stopped early, but not a mistyped command.
        display.complain("error: Nothing was built: the program failed before it asked for a kernel.")
        status = 2
    return results, runs, status or int(not all_well(results)) or (0 if is_whole else _STOPPED_EARLY)


def _summarize(run: "Rehearsed") -> None:
    display.say("", *coverage.lines(run.coverage, run.gpu))
    if run.gaps:
        display.say("The real run may also compile for these reasons:")
        display.say(*(f"  {gap}" for gap in run.gaps[:_MAX_GAPS_SHOWN]))
        display.say(*coverage.more(len(run.gaps) - _MAX_GAPS_SHOWN, "  "))
    display.say("")
