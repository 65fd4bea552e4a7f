"""Progress and summaries: a live bar on a terminal, plain lines elsewhere."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tlpool.wording import counted, printable, tally

if TYPE_CHECKING:
    from tlpool.results import Report

_MAX_JOBS_SHOWN = 5
_MAX_CAUSES_SHOWN = 20
_MAX_ERROR_LINES = 12


def say(*lines: str) -> None:
    for line in lines:
        print(printable(line))


def complain(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)  # a live bar replaces sys.stderr


def table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable("-" if cell is None else str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells))


@contextlib.contextmanager
def progress(total: int | None) -> Iterator[Callable[[str, str], None]]:
    """Gives a function that takes each item's status, and its line for a log."""
    counts: Counter[str] = Counter()
    if not sys.stderr.isatty():

        def print_line(status: str, line: str) -> None:
            counts[status] += 1
            complain(f"[{counts.total()}{f'/{total}' if total else ''}] {line}")

        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=5) as bar:
        task = bar.add_task("compiling", total=total)

        def advance(status: str, _line: str) -> None:
            counts[status] += 1
            bar.update(task, advance=1, description=tally(counts))

        yield advance


def summary(report: "Report") -> None:
    from tlpool.results import PULL_PHASE, failures_by_cause

    groups = failures_by_cause(report.results)
    for cause, failures in list(groups.items())[:_MAX_CAUSES_SHOWN]:
        lines = [cause, *(f"  {failure.label}" for failure in failures[:_MAX_JOBS_SHOWN])]
        if len(failures) > _MAX_JOBS_SHOWN:
            lines.append(f"  and {len(failures) - _MAX_JOBS_SHOWN:,} more")
        lines += [f"    | {line}" for line in failures[0].error.splitlines()[1 : _MAX_ERROR_LINES + 1]]
        if command := failures[0].failed.repro_command():
            lines += [
                f"  To repeat {'the first' if failures[1:] else 'it'} in the foreground:",
                f"    {command}",
            ]
        print(printable("\n".join(lines)), end="\n\n")
    if len(groups) > _MAX_CAUSES_SHOWN:
        print(f"And {len(groups) - _MAX_CAUSES_SHOWN:,} more causes. --report lists them all.\n")
    if pulled := sum(PULL_PHASE in result.seconds for result in report.results):
        print(f"{counted(pulled, 'job')} got kernels from the remote.")
    print(report)
