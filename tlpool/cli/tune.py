"""`tlpool tune`."""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tlpool.cli import display, options
from tlpool.wording import tally

if TYPE_CHECKING:
    from tlpool.core.gpus import Profile
    from tlpool.results import Tuned

_ROWS = 5


def tune(
    source: Annotated[Path, typer.Argument(metavar="SWEEP", help="A sweep file.", show_default=False)],
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    report: options.ReportFile = None,
    trials: Annotated[
        int | None, typer.Option(metavar="N", help="Try so many configs of each case, chosen by a model.")
    ] = None,
    budget: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Have a model choose configs for so long in all, as in 90 or 2m."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="The search's seed. Default: 0.")] = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE.py", help="Write the winners, with a lookup by shape.")
    ] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Measure again what earlier runs have saved.")
    ] = False,
    trial_timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="Each config's deadline on the GPU. Default: 30.")
    ] = None,
    batch: options.Batch = True,
    placement: options.Placement = options.PlacementChoice.DEFAULT,
    remote: options.RemoteUrl = None,
    remote_read_only: options.RemoteReadOnly = False,
    _verbose: options.Verbose = False,
) -> None:
    """Build, check and time every config, or those that a search picks, and keep each case's best.

    A case is one call of a kernel function in the sweep file, and a config is a choice of its tunable
    arguments. Timing needs a real GPU, here or on the cluster. Exits with 1 if a case has no winner.
    """
    from tlpool.core import gpus
    from tlpool.dispatch.calls import check_files
    from tlpool.jobs import Job
    from tlpool.pool import Pool, executor_of, uses_server
    from tlpool.reports import files, shape_table
    from tlpool.results import Report, Trial, config_text
    from tlpool.sources import quantities, sweep
    from tlpool.tune import spec
    from tlpool.tune.tuning import Tuning

    started = time.monotonic()
    for destination in report or ():
        files.check_destination(destination)
    if table:
        shape_table.check_destination(table)
    read = sweep.read(source, "if it says so" if trials is None and budget is None else "always")
    seconds = read.budget if budget is None else quantities.seconds(budget)
    timeout, seed = read.timeout if timeout is None else timeout, read.seed if seed is None else seed
    limits = spec.Limits(seconds, fresh, timeout, trial_timeout, trials, seed)
    types = gpus.distinct([gpus.resolve(name) for name in gpu or ()] or read.profiles() or _unnamed(address))
    specs = spec.of_sweep(read)
    named = (job for each in specs for job in (each.job, each.reference, each.inputs, each.hints))
    check_files(job for job in named if isinstance(job, Job))

    tunings: list[Tuning] = []
    status, server = 0, uses_server(address, workers, batch)
    try:
        with (
            Pool(
                types,
                cache_dir,
                address,
                workers,
                batch=batch,
                placement=placement.value,
                server=server,
                remote=remote,
                remote_read_only=remote_read_only,
            ) as pool,
            display.progress(None) as advance,
        ):

            def show(job: Job, trial: Trial) -> None:
                outcome = f"{trial.latency_ms:.4g} ms" if trial.latency_ms else trial.status
                advance(
                    trial.status,
                    f"{outcome}{' (saved)' * trial.resumed} {job} with {config_text(trial.config)}",
                )

            # All are made first, so that a type with no GPU is refused before any work, and one budget runs.
            for turn, profile in enumerate(types, 1):
                if seconds is not None:
                    left = seconds * turn / len(types) - (time.monotonic() - started)
                    limits = replace(limits, budget=max(left, 1e-3))
                tunings.append(Tuning(executor_of(pool), profile, specs, limits, show))
            for tuning in tunings:
                tuning.run()
    except KeyboardInterrupt:
        status = 130

    results = [tuned for tuning in tunings for tuned in tuning.results()]
    result = Report(results, time.monotonic() - started)
    try:
        for destination in report or ():  # first, since whoever reads the output may have gone
            files.write(result, destination)
        if table and not status:
            shape_table.write(results, table)
    finally:
        for tuned in results:
            _show(tuned)
        display.summary(result)
    raise typer.Exit(status or int(not result.ok))


def _unnamed(address: str | None) -> list["Profile"]:
    """A project builds for many GPU types, and one machine can measure only those that it has."""
    from tlpool.fleet.gpu_connection import local_cards_of
    from tlpool.pool import uses_cluster
    from tlpool.sources import project

    types = project.gpus().value
    if len(types) == 1 or uses_cluster(address):
        return types
    return [each for each in types if each.kind == "c" or local_cards_of(each)] or types


def _show(tuned: "Tuned") -> None:
    from tlpool.results import config_text, headline

    outcome = tally(Counter(str(trial.status) for trial in tuned.trials)) or "no trials"
    if resumed := sum(trial.resumed for trial in tuned.trials):
        outcome += f", {resumed:,} of them from saved trials"
    display.say(f"{tuned.job} on {tuned.card or tuned.gpu}: {outcome}")
    if tuned.latency_ms is None:
        display.say(f"  No winner. {headline(tuned.error)}")
    else:
        rows: list[tuple[object, ...]] = [("", "", "ms", "spread", "slower", "launches", "config")]
        for rank, trial in enumerate(tuned.trials[:_ROWS]):
            if trial.latency_ms is not None and trial.spread_ms is not None:
                place = rank + 1 if rank else "best so far" if tuned.partial else "winner"
                slower = f"{trial.latency_ms / tuned.latency_ms - 1:+.1%}" if rank else ""
                figures = (f"{trial.latency_ms:.4g}", f"{trial.spread_ms / trial.latency_ms:.1%}", slower)
                rows.append(("", place, *figures, trial.launches, config_text(trial.config)))
        display.table(rows)
    display.say(*(f"  {note}" for note in tuned.notes), "")
