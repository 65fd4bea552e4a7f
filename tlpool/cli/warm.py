"""`tlpool warm`."""

import time
from pathlib import Path
from typing import Annotated

import typer

from tlpool.cli import display, options


def warm(
    sources: Annotated[
        list[Path],
        typer.Argument(metavar="SOURCE", help="Sweep files and recordings.", show_default=False),
    ],
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    report: options.ReportFile = None,
    batch: options.Batch = True,
    placement: options.Placement = options.PlacementChoice.DEFAULT,
    wait: options.Wait = 0,
    replicate: options.Replicate = False,
) -> None:
    """Build every kernel of the sources into TileLang's cache."""
    from tlpool.pool import Pool
    from tlpool.reports import files
    from tlpool.results import Report, Result, Status
    from tlpool.sources.job_groups import all_well, losses, read

    started = time.monotonic()
    for destination in report or ():
        files.check_destination(destination)
    groups = read(sources, gpu or ())
    jobs = [(job, group.gpu.name) for group in groups for job in group.jobs]
    ended: dict[tuple[int, str], Result] = {}
    status = 0
    try:
        with (
            Pool(
                [group.gpu for group in groups],
                cache_dir,
                address,
                workers,
                batch=batch,
                placement=placement.value,
                wait=wait,
                replicate=replicate,
            ) as pool,
            display.progress(len(jobs)) as show,
        ):

            def note(result: Result) -> None:
                ended[id(result.job), result.gpu] = result
                show(result.status, f"{result.status} {result.job} for {result.gpu}")

            pool.warm(groups, timeout=timeout, on_result=note)
    except KeyboardInterrupt:
        status = 130

    results = [
        ended.get((id(job), its)) or Result(job=job, gpu=its, status=Status.CANCELLED) for job, its in jobs
    ]
    result = Report(results + losses(groups), time.monotonic() - started)
    display.summary(result)
    for destination in report or ():
        files.write(result, destination)
    raise typer.Exit(status or int(not all_well(result.results)))
