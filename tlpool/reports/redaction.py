"""What a report may say. CI publishes reports, and a job's error or output may quote a credential."""

import dataclasses
from collections import Counter, defaultdict
from typing import Any, TypeVar

from msgspec import structs

from tlpool.core.credentials import hidden
from tlpool.process.coverage import Rehearsed, Site
from tlpool.results import Artifact, Report, Result, Trial, set_repro

_Part = TypeVar("_Part", Result, Artifact, Trial)


def of_report(report: Report) -> Report:
    return dataclasses.replace(report, results=[*map(_of_part, report.results)])


def of_rehearsal(run: Rehearsed) -> Rehearsed:
    stops, skipped = defaultdict[Site, list[str]](list), Counter[str]()
    for site, parts in run.coverage.stops.items():
        stops[structs.replace(site, what=hidden(site.what))] += parts
    for reason, count in run.coverage.skipped.items():
        skipped[hidden(reason)] += count
    coverage = dataclasses.replace(run.coverage, stops=stops, skipped=skipped)
    return Rehearsed(run.gpu, coverage, [*map(hidden, run.gaps)])


def _of_part(part: _Part) -> _Part:
    changes: dict[str, Any] = {}
    for name in ("error", "log", "artifacts", "trials"):
        if value := getattr(part, name, None):
            changes[name] = hidden(value) if isinstance(value, str) else tuple(map(_of_part, value))
    if not changes:
        return part
    set_repro(copy := dataclasses.replace(part, **changes), part.repro_command)
    return copy
