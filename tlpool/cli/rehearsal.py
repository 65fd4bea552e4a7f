"""`tlpool warm -- COMMAND`."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tlpool.cli import coverage, display, record
from tlpool.errors import SetupError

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

    from tlpool.commands.rehearse import Rehearsal
    from tlpool.core import gpus
    from tlpool.dispatch import unbuildable
    from tlpool.dispatch.job_state import JobFuture
    from tlpool.pool import executor_of
    from tlpool.sources.job_groups import all_well

    profiles = record.resolved(gpu) or [gpus.default()]
    futures: list[JobFuture] = []
    runs: list[Rehearsed] = []
    status = 0
    try:
        with tempfile.TemporaryDirectory(prefix="tlpool-rehearsal-") as folder, open_pool(profiles) as pool:
            executor, output = executor_of(pool), Path(folder, "rehearsal.tlrec")
            rehearsal = Rehearsal(command, executor, output, timeout, workers, futures.append)
            runs.extend(map(rehearsal.run, profiles))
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
    return results, runs, status or int(not all_well(results)) or (0 if is_whole else _STOPPED_EARLY)


def _summarize(run: "Rehearsed") -> None:
    display.say("", *coverage.lines(run.coverage, run.gpu))
    if run.gaps:
        display.say("The real run may also compile for these reasons:")
        display.say(*(f"  {gap}" for gap in run.gaps[:_MAX_GAPS_SHOWN]))
        display.say(*coverage.more(len(run.gaps) - _MAX_GAPS_SHOWN, "  ", ""))
    display.say("")
