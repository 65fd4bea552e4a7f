"""A report as a file. The ending of its name chooses the format."""

import csv
import dataclasses
import io
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

from tlpool.errors import SetupError, errors_named
from tlpool.process.coverage import Rehearsed
from tlpool.reports import html, junit, redaction
from tlpool.results import Artifact, Repeatable, Report, Result, Trial, Tuned

FORMAT_VERSION = 1
MAX_COMMANDS = 200
_TRIAL_FIELDS = tuple(field.name for field in dataclasses.fields(Trial))


def check_destination(path: Path) -> None:
    """Refuse a bad name before the work, and not after it."""
    if path.suffix.lower() not in _FORMATS:
        raise SetupError(f"The report {path} must end in {' or '.join(_FORMATS)}.")
    check_writable("report", path)


def check_writable(what: str, path: Path) -> None:
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise SetupError(f"The {what} {path} cannot be written. Check that its folder exists.")


def write(report: Report, path: Path, rehearsed: Sequence[Rehearsed] = ()) -> None:
    render = _FORMATS[path.suffix.lower()]
    text = render(redaction.of_report(report), [*map(redaction.of_rehearsal, rehearsed)])
    with errors_named(path):
        path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _json(report: Report, rehearsed: Sequence[Rehearsed] = ()) -> str:
    commands = _ReproCommands()
    document = {
        "version": FORMAT_VERSION,
        "seconds": round(report.seconds, 3),
        "counts": report.counts,
        "results": [_result(result, commands) for result in report.results],
        **({"rehearsals": list(map(_rehearsal, rehearsed))} if rehearsed else {}),
    }
    return json.dumps(document, indent=1, default=str, skipkeys=True) + "\n"  # a config may hold anything


def _rehearsal(run: Rehearsed) -> dict[str, Any]:
    coverage, plain = run.coverage, msgspec.structs.asdict
    return {
        "gpu": run.gpu,
        "tests": {
            "ended": coverage.ended["test"],
            "total": coverage.total["test"],
        },
        "skipped": coverage.skipped,
        "processes": {"ended": coverage.ended["process"], "total": coverage.total["process"]},
        "stopped": [plain(site) | {"parts": parts} for site, parts in coverage.stops.items()],
        "invented": list(map(plain, coverage.inventions)),
        "gaps": run.gaps,
    }


def _result(result: Result, commands: "_ReproCommands") -> dict[str, Any]:
    return {
        "job": str(result.job),
        "gpu": result.gpu,
        "status": result.status,
        "node": result.node,
        "error": result.error,
        "repro": commands(result),
        "log": result.log,
        "seconds": {phase: round(seconds, 4) for phase, seconds in result.seconds.items()},
        "artifacts": [_artifact(each) | {"repro": commands(each)} for each in result.artifacts],
        **(_tuning(result, commands) if isinstance(result, Tuned) else {}),
    }


def _tuning(tuned: Tuned, commands: "_ReproCommands") -> dict[str, Any]:
    plain = ("config", "latency_ms", "partial", "untried", "checked", "card", "notes")
    trials = [_trial(each) | {"repro": commands(each)} for each in tuned.trials]
    return {**{name: getattr(tuned, name) for name in plain}, "trials": trials}


def _trial(trial: Trial) -> dict[str, Any]:
    return {name: getattr(trial, name) for name in _TRIAL_FIELDS}


def _csv(report: Report) -> str:
    """A row for each trial, or for a job that has none."""
    text = io.StringIO()
    columns = ("job", "gpu", *_TRIAL_FIELDS, "winner", "partial", "checked", "version")
    rows = csv.DictWriter(text, columns)
    rows.writeheader()
    for result in report.results:
        each: list[dict[str, Any]] = [{"status": result.status, "error": result.error}]
        if isinstance(result, Tuned) and result.trials:
            each = [
                _trial(trial)
                | {
                    "config": json.dumps(trial.config, default=str, skipkeys=True),
                    "winner": result.ok and not rank,
                }
                | {"partial": result.partial, "checked": result.checked}
                for rank, trial in enumerate(result.trials)
            ]
        for row in each:
            cells = {"job": str(result.job), "gpu": result.gpu, **row, "version": FORMAT_VERSION}
            rows.writerow({name: _inert(cell) for name, cell in cells.items()})
    return text.getvalue()


def _inert(cell: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _artifact(artifact: Artifact) -> dict[str, Any]:
    plain = ("status", "key", "name", "error", "config", "registers", "shared_memory", "spills", "threads")
    return {
        **{name: getattr(artifact, name) for name in (*plain, "arch", "backend", "compile_remains")},
        "path": str(artifact.path) if artifact.path else None,
        "params": msgspec.to_builtins(artifact.params),
    }


class _ReproCommands:
    """The first failures of a report get their commands. Saving more would push the first out."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, failed: Repeatable) -> str | None:
        if len(self._given) < MAX_COMMANDS and (command := failed.repro_command()):
            self._given.add(command)
            return command
        return None


_FORMATS: dict[str, Callable[[Report, Sequence[Rehearsed]], str]] = {
    ".json": _json,
    ".csv": lambda report, _: _csv(report),
    ".html": lambda report, _: html.render(report),
    ".xml": lambda report, rehearsed: junit.render(report, rehearsed, _ReproCommands()),
}
