"""`tlpool warm`."""

from pathlib import Path
from typing import Annotated

import typer

from tlpool.cli import options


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
    import queue
    import time

    from tlpool.cache.store import Cache, roots_from
    from tlpool.cli import display
    from tlpool.core import gpus
    from tlpool.dispatch import unbuildable
    from tlpool.dispatch.job_state import JobFuture
    from tlpool.pool import Pool, executor_of
    from tlpool.reports import files
    from tlpool.results import Report
    from tlpool.sources.job_groups import all_well, losses, read

    started = time.monotonic()
    for destination in report or ():
        files.check_destination(destination)
    work = read(sources, [gpus.resolve(name) for name in gpu or ()])

    futures: list[JobFuture] = []
    done: queue.SimpleQueue[JobFuture] = queue.SimpleQueue()
    status = 0
    try:
        with (
            Pool(
                [each.gpu for each in work],
                cache_dir,
                address,
                workers,
                batch=batch,
                placement=placement.value,
                wait=wait,
                replicate=replicate,
            ) as pool,
            display.progress(sum(len(each.jobs) for each in work)) as show,
        ):
            for each in work:
                deadline = each.timeout if timeout is None else timeout
                for future in executor_of(pool).submit_each(each.jobs, each.gpu, deadline):
                    futures.append(future)
                    future.add_done_callback(done.put)  # type: ignore[arg-type]
            for _ in futures:
                show(done.get().outcome())
    except KeyboardInterrupt:
        status = 130

    result = Report([future.outcome() for future in futures] + losses(work), time.monotonic() - started)
    unbuildable.note(Cache(roots_from(cache_dir or None)), result.results)
    display.summary(result)
    for destination in report or ():
        files.write(result, destination)
    raise typer.Exit(status or int(not all_well(result.results)))
