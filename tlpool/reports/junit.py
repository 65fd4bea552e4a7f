"""Reports as JUnit XML, within what Jenkins' schema allows. GitLab and GitHub's reporters read that too."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from tlpool.process.coverage import Rehearsed
from tlpool.results import Repeatable, Report, Result, Status, Tuned, config_text, failures_by_cause, headline
from tlpool.sources.job_groups import excused
from tlpool.wording import printable


@dataclass(frozen=True)
class JUnitCase:
    suite: str
    name: str
    verdict: Literal["failure", "skipped"] | None = None  # None if it passed
    status: str = ""
    text: str = ""  # its first line states the cause
    output: str = ""
    seconds: float = 0.0


def render(
    report: Report, rehearsed: Sequence[Rehearsed], command_for: Callable[[Repeatable], str | None]
) -> str:
    is_excused = excused(report.results)
    cases = [_job(result, is_excused(result), command_for) for result in report.results]
    return document([*cases, *map(_rehearsal, rehearsed)], report.seconds)


def document(cases: Sequence[JUnitCase], seconds: float) -> str:
    root = _element(None, "testsuites", name="tlpool", **_totals(cases), time=f"{seconds:.3f}")
    suites: dict[str, list[JUnitCase]] = {}
    for case in cases:
        suites.setdefault(f"tlpool.{case.suite}", []).append(case)
    for name, its in suites.items():
        skipped, took = sum(case.verdict == "skipped" for case in its), sum(case.seconds for case in its)
        suite = _element(
            root, "testsuite", name=name, **_totals(its), skipped=str(skipped), time=f"{took:.3f}"
        )
        for label, case in zip(_distinct_names(its), its, strict=True):
            test = _element(suite, "testcase", classname=name, name=label, time=f"{case.seconds:.3f}")
            if case.verdict:
                _element(
                    test,
                    case.verdict,
                    case.text,
                    type=case.status,
                    message=headline(case.text) or case.status,
                )
            if case.output:
                _element(test, "system-out", case.output)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _job(result: Result, is_excused: bool, command_for: Callable[[Repeatable], str | None]) -> JUnitCase:
    """What leaves the exit status at 0 fails no case either."""
    lines = [result.log.rstrip()]
    if isinstance(result, Tuned) and result.config is not None:
        lines += [f"Best: {config_text(result.config)}, {result.latency_ms:.4g} ms.", *result.notes]
    for cause, rows in failures_by_cause([result]).items():
        lines += [f"{row.label}: {cause}" for row in rows if row.failed is not result]
    command = command_for(result)
    is_skipped = is_excused or result.status is Status.CANCELLED
    return JUnitCase(
        f"{'tune' if isinstance(result, Tuned) else 'warm'}.{result.gpu}",
        str(result.job),
        None if result.ok else "skipped" if is_skipped else "failure",
        result.status,
        (result.error or "") + (f"\n\nTo repeat it in the foreground:\n  {command}" if command else ""),
        "\n".join(filter(None, lines)),
        sum(result.seconds.values()),
    )


def _rehearsal(run: Rehearsed) -> JUnitCase:
    reasons = [*(f"{site} ({', '.join(parts)})" for site, parts in run.coverage.stops.items()), *run.gaps]
    verdict: Literal["failure"] | None = None if run.is_whole else "failure"
    return JUnitCase(
        f"warm.{run.gpu}", "the rehearsal reaches its end", verdict, "stopped", "\n".join(reasons)
    )


def _totals(cases: Sequence[JUnitCase]) -> dict[str, str]:
    return {
        "tests": str(len(cases)),
        "failures": str(sum(c.verdict == "failure" for c in cases)),
        "errors": "0",
    }


def _distinct_names(cases: Sequence[JUnitCase]) -> Iterator[str]:
    """Long arguments are cut short in a job's name, and GitLab shows only one case of each name."""
    seen: Counter[str] = Counter()
    for case in cases:
        seen[case.name] += 1
        yield case.name if seen[case.name] == 1 else f"{case.name} #{seen[case.name]}"


def _element(
    parent: ElementTree.Element | None, tag: str, text: str = "", /, **attributes: str
) -> ElementTree.Element:
    element = ElementTree.Element(tag, {name: _legal(value) for name, value in attributes.items()})
    element.text = _legal(text)
    if parent is not None:
        parent.append(element)
    return element


def _legal(text: str) -> str:
    """XML has no way to write most control characters, or these two."""
    return re.sub("[\ufffe\uffff]", lambda found: ascii(found[0])[1:-1], printable(text))
