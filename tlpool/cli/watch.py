"""`tlpool warm --watch`."""

import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tlpool.cli import display
from tlpool.errors import SetupError
from tlpool.wording import counted

if TYPE_CHECKING:
    from tlpool.dispatch.executor import JobGroup
    from tlpool.pool import Pool
    from tlpool.results import Report

_FIGURES = {"registers": "registers", "spills": "spilled bytes", "shared_memory": "shared bytes"}
_MAX_KERNELS_SHOWN = 20


def watch(
    sources: Sequence[Path],
    read: Callable[[], list["JobGroup"]],
    open_pool: Callable[..., "Pool"],
    timeout: float | None,
    finish: Callable[["Report"], None],
) -> None:
    """Build the jobs now and after each save, until Ctrl-C. Only the first round refuses bad input."""
    from tlpool.results import Report
    from tlpool.sources.job_groups import losses
    from tlpool.sources.watching import WatchedFiles

    files, groups = WatchedFiles(sources), read()
    known: dict[str, dict[str, int]] = {}
    with open_pool([group.gpu for group in groups]) as pool:
        while True:
            try:
                started, groups = time.monotonic(), groups or read()
                files.follow(groups)
                results = [*pool.warm(groups, timeout=timeout).results, *losses(groups)]
                report = Report(results, time.monotonic() - started)
                _show_changes(report, known)
                finish(report)
            except SetupError as error:
                display.complain(f"error: {error}")
            print("Waiting for a change. Ctrl-C ends this.", flush=True)
            groups = []
            display.say("", f"Changed: {', '.join(map(os.path.basename, files.wait()))}")


def _show_changes(report: "Report", known: dict[str, dict[str, int]]) -> None:
    """`known` has each kernel's figures from when it last built, so a round with an error loses none."""
    lines = []
    for result in report.results:
        for number, artifact in enumerate(result.artifacts, 1):
            which = f", {artifact.config or f'kernel {number}'}" * (len(result.artifacts) > 1)
            label = f"{result.job}{which} for {result.gpu}"
            now = {
                word: value
                for name, word in _FIGURES.items()
                if (value := getattr(artifact, name)) is not None
            }
            then = known.get(label, {})
            if artifact.ok and now and now != then:
                known[label] = now
                parts = (
                    f"{word} {f'{then[word]:,} -> ' if then.get(word, value) != value else ''}{value:,}"
                    for word, value in now.items()
                )
                lines.append(f"{label}: {', '.join(parts)}")
    display.say(*lines[:_MAX_KERNELS_SHOWN])
    if len(lines) > _MAX_KERNELS_SHOWN:
        display.say(
            f"And {counted(len(lines) - _MAX_KERNELS_SHOWN, 'more kernel')}. -k picks among the jobs."
        )
