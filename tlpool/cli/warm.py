"""`tlpool warm`."""

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tlpool.cli import display, options, rehearsal, watch
from tlpool.errors import SetupError

if TYPE_CHECKING:
    from tlpool.dispatch.executor import JobGroup
    from tlpool.pool import Pool
    from tlpool.process.coverage import Rehearsed
    from tlpool.results import Result


def warm(
    context: typer.Context,
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="SOURCE... | -- COMMAND...",
            help="Sweep files and recordings, or a program to run under a simulated GPU.",
            show_default=False,
        ),
    ] = None,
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
    patterns: Annotated[
        list[str] | None,
        typer.Option("-k", metavar="PATTERN", help="Only jobs with this in their name. May be repeated."),
    ] = None,
    is_watching: Annotated[
        bool, typer.Option("--watch", help="Build again after each save, and show what changed.")
    ] = False,
    remote: options.RemoteUrl = None,
    remote_read_only: options.RemoteReadOnly = False,
    _verbose: options.Verbose = False,
) -> None:
    """Build every kernel of the sources, or of a program, into TileLang's cache.

    A source is a sweep file, which lists calls of kernel functions, or a recording from `tlpool record`.
    After `--`, the program runs under a simulated GPU, and the kernels that it asks for are built. No GPU
    is needed. Exits with 1 if a kernel was not built, and with 3 if the program stopped early.
    """
    from tlpool.pool import Pool, uses_server
    from tlpool.reports import files
    from tlpool.results import Report
    from tlpool.sources import job_groups

    started = time.monotonic()
    after = context.meta.get("command")
    if after and all(
        word.lower().endswith((".toml", ".tlrec")) for word in after
    ):  # `--` only ended the flags
        sources = [*(sources or ()), *map(Path, context.meta.pop("command"))]
    command = options.command_or_sources(context, sources)
    if command and (patterns or is_watching):
        raise SetupError("-k and --watch apply to sources, not to a command.")
    for destination in report or ():
        files.check_destination(destination)
    cluster: dict[str, Any] = {"placement": placement.value, "wait": wait, "replicate": replicate}
    shared: dict[str, Any] = {"remote": remote, "remote_read_only": remote_read_only}
    server = uses_server(address, workers, batch)
    open_pool = functools.partial(
        Pool,
        cache_dir=cache_dir,
        address=address,
        workers=workers,
        batch=batch,
        server=server,
        **cluster,
        **shared,
    )
    rehearsed: list[Rehearsed] = []

    def read() -> list["JobGroup"]:
        return job_groups.matching(job_groups.read(sources or (), gpu or ()), patterns or ())

    def finish(result: Report) -> None:
        display.summary(result)
        for destination in report or ():
            files.write(result, destination, rehearsed)

    if is_watching:
        with contextlib.suppress(KeyboardInterrupt):
            watch.watch(sources or (), read, open_pool, timeout, finish)
        raise typer.Exit(130)
    if command:
        results, rehearsed, status = rehearsal.warm(command, gpu or (), open_pool, timeout, workers)
    else:
        results, status = _warm_sources(read(), open_pool, timeout)
    finish(Report(results, time.monotonic() - started))
    raise typer.Exit(status)


def _warm_sources(
    groups: Sequence["JobGroup"], open_pool: Callable[..., "Pool"], timeout: float | None
) -> tuple[list["Result"], int]:
    from tlpool.results import Result, Status
    from tlpool.sources.job_groups import all_well, losses

    jobs = [(job, group.gpu.name) for group in groups for job in group.jobs]
    ended: dict[tuple[int, str], Result] = {}
    status = 0
    try:
        with open_pool([group.gpu for group in groups]) as pool, display.progress(len(jobs)) as show:

            def note(result: Result) -> None:
                ended[id(result.job), result.gpu] = result
                show(result.status, f"{result.status} {result.job} for {result.gpu}")

            pool.warm(groups, timeout=timeout, on_result=note)
    except KeyboardInterrupt:
        status = 130

    results = [
        ended.get((id(job), its)) or Result(job=job, gpu=its, status=Status.CANCELLED) for job, its in jobs
    ]
    results += losses(groups)
    return results, status or int(not all_well(results))
