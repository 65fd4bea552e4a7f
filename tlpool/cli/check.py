"""`tlpool check`."""

import json
import os
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from tlpool.cli import display, options, record
from tlpool.errors import SetupError, errors_named
from tlpool.wording import counted, tally

if TYPE_CHECKING:
    from tlpool.commands.check import Checked

_REPORT_VERSION = 1
_STATUSES = ("hit", "miss", "stale", "damaged", "failed", "unbuildable")


def check(
    context: typer.Context,
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="SOURCE... | -- COMMAND...",
            help="Sweep files and recordings, or a program to run until its first miss.",
            show_default=False,
        ),
    ] = None,
    gpu: options.Gpus = None,
    cache_dir: options.CacheDir = None,
    address: options.Address = None,
    workers: options.Workers = None,
    timeout: options.Timeout = None,
    report: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Write a report: .json, or .xml for JUnit. May be repeated."),
    ] = None,
    _verbose: options.Verbose = False,
) -> None:
    """Say whether each kernel is in the cache, and if not, why. Compiles nothing.

    It takes sweep files and recordings, or after `--` a program, which is stopped at the first kernel that
    it would have to compile. Exits with 1 if there is such a kernel.
    """
    command = options.command_or_sources(context, sources)
    if command:
        if (address, workers, timeout) != (None,) * 3 or report:
            raise SetupError(
                "--address, --workers, --timeout and --report apply to sources, not to a command."
            )
        _check_command(command, gpu or (), cache_dir)

    from tlpool.commands import check
    from tlpool.reports import files
    from tlpool.sources import project
    from tlpool.sources.job_groups import read

    started = time.monotonic()
    for destination in report or ():
        if destination.suffix.lower() not in (".json", ".xml"):
            raise SetupError(f"The report {destination} must end in .json or .xml.")
        files.check_destination(destination)
    named = check.Sources(sources or (), gpu or (), address, workers, timeout)
    groups = read(named.paths, named.gpus)
    results = []
    scope = check.Scope(bool(cache_dir), own_variables=True, own_gpu=not gpu)
    project.warn_if_unknown_to_tilelang(cache_dir)
    for each in check.check(groups, project.cache(cache_dir), named, scope):
        results.append(each)
        display.say(each.finding.describe(f"{each.label} for {each.gpu}"))
    found = Counter(str(each.finding.status) for each in results)
    counts = {status: found[status] for status in _STATUSES}
    print(f"{counted(len(results), 'kernel')}: {tally(counts)}")
    for destination in report or ():
        is_junit = destination.suffix.lower() == ".xml"
        text = _junit(results, time.monotonic() - started) if is_junit else _json(counts, results)
        with errors_named(destination):
            destination.write_text(text, encoding="utf-8")
    raise typer.Exit(int(counts["hit"] + counts["unbuildable"] < len(results)))


def _check_command(command: Sequence[str], gpu: Sequence[str], cache_dir: str | None) -> NoReturn:
    from tlpool.cache.store import roots_from
    from tlpool.intercept import launch
    from tlpool.process.session import Notice
    from tlpool.sources import project

    if not cache_dir:
        project.warn_if_unknown_to_tilelang()
        project.hand_over_cache()
    env = {"TILELANG_CACHE_DIR": os.pathsep.join(map(str, roots_from(cache_dir)))} if cache_dir else {}
    runs = record.watch_each(command, None, record.resolved(gpu), env)
    for run in runs:
        if not run.journal.heard[Notice.MISS] and not run.journal.fault():
            count = len(run.journal.heard[Notice.ASKED])
            record.say(f"{counted(count, 'kernel')}{run.label}: {count:,} hit")
    launch.exit_as(record.status_of(runs))


def _json(counts: dict[str, int], results: Sequence["Checked"]) -> str:
    from tlpool.core.credentials import hidden

    rows = [
        {
            "kernel": r.label,
            "gpu": r.gpu,
            "key": r.key,
            "status": r.finding.status,
            "reasons": [*map(hidden, r.finding.reasons)],
        }
        for r in results
    ]
    return json.dumps({"version": _REPORT_VERSION, "counts": counts, "results": rows}, indent=1) + "\n"


def _junit(results: Sequence["Checked"], seconds: float) -> str:
    from tlpool.core.credentials import hidden
    from tlpool.reports import junit

    def case(each: "Checked") -> junit.JUnitCase:
        status, reasons = each.finding.status, "\n".join(map(hidden, each.finding.reasons))
        if status == "hit":
            return junit.JUnitCase(f"check.{each.gpu}", each.label)
        return junit.JUnitCase(
            f"check.{each.gpu}",
            each.label,
            "skipped" if status == "unbuildable" else "failure",
            status,
            reasons,
        )

    return junit.document([*map(case, results)], seconds)
