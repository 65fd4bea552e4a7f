"""A report as one self-contained HTML page, with no script in it."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from html import escape

from tlpool.reports import search_plots
from tlpool.results import Report, Span, Tuned, config_text, failures_by_cause

MAX_BARS = 20_000
MAX_ROWS = 20

_COLOURS = {
    "import": "#999999",
    "elaborate": "#56b4e9",
    "lower": "#0072b2",
    "headers": "#cc79a7",
    "nvcc": "#e69f00",
    "ptxas": "#d55e00",
    "link": "#009e73",
}
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #8884; text-align: right }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8882; padding: .6rem }
summary, li { overflow-wrap: anywhere }
svg text { fill: currentColor; font-size: 11px }
.key { display: inline-block; width: .8em; height: .8em; margin: 0 .3em 0 1em }
"""
_LEFT, _WIDTH, _LANE = 110, 870, 16


def render(report: Report) -> str:
    summary = f"{report}."
    tunings = [part for result in report.results if isinstance(result, Tuned) for part in _tuning(result)]
    rest = (*_failures(report), *_timeline(report), *_slowest(report))
    return document("tlpool report", f"<p>{summary}</p>", *tunings, *rest)


def document(title: str, *parts: str) -> str:
    head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>{title}</title>'
    return "\n".join(
        ['<!doctype html><html lang="en">', head, f"<style>{_STYLE}</style><h1>{title}</h1>", *parts, ""]
    )


def _tuning(tuned: Tuned) -> Iterator[str]:
    yield f"<h2>{escape(f'{tuned.job} on {tuned.card or tuned.gpu}')}</h2>"
    if tuned.config is None:
        yield f"<p>{escape(tuned.error or '')}</p>"
    else:
        title = "Best so far (partial)" if tuned.partial else "Winner"
        yield f"<p>{title}: <b>{escape(config_text(tuned.config))}</b>, {tuned.latency_ms:.4g} ms.</p>"
    yield from (f"<p>{escape(note)}</p>" for note in tuned.notes)
    timed = [(trial, trial.latency_ms) for trial in tuned.trials if trial.latency_ms][:MAX_BARS]
    if not timed:
        return
    # A log scale, or one very slow config would flatten the rest.
    low, high = min(ms for _, ms in timed) / 1.1, max(ms for _, ms in timed) * 1.1

    def y(ms: float) -> str:
        return f"{210 - 200 * math.log(min(max(ms, low), high) / low) / math.log(high / low):.1f}"

    yield '<svg viewBox="0 0 1000 235" role="img" aria-label="Latency of each config, best first">'
    for ms in (low * (high / low) ** (tick / 4) for tick in range(5)):
        yield f'<path d="M{_LEFT} {y(ms)}h{_WIDTH}" stroke="#8884"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(ms)}" dy="4" text-anchor="end">{ms:.3g} ms</text>'
    for rank, (trial, ms) in enumerate(timed):
        x, half = f"{_LEFT + _WIDTH * (rank + 0.5) / len(timed):.1f}", (trial.spread_ms or 0) / 2
        colour = "#d55e00" if trial.finalist else "#0072b2"
        yield (
            f'<path d="M{x} {y(ms - half)}V{y(ms + half)}" stroke="{colour}"/>'
            f'<circle cx="{x}" cy="{y(ms)}" r="4" fill="{colour}">'
            f"<title>{ms:.4g} ms: {escape(config_text(trial.config))}</title></circle>"
        )
    yield f'<text x="{_LEFT}" y="230">Configs, best first. Finalists are orange; a line is the spread.</text>'
    yield "</svg><table><tr><th>config</th><th>ms</th><th>spread</th><th>launches</th></tr>"
    for trial, ms in timed[:MAX_ROWS]:
        cells = (escape(config_text(trial.config)), f"{ms:.4g}", f"{trial.spread_ms:.2g}", trial.launches)
        yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
    yield "</table>"
    yield from search_plots.progress(tuned)
    yield from search_plots.effects(tuned)


def _failures(report: Report) -> Iterator[str]:
    groups = failures_by_cause(report.results)
    if groups:
        yield "<h2>Failures</h2>"
    for cause, failures in groups.items():
        yield f"<details open><summary><b>{len(failures):,} &times;</b> {escape(cause)}</summary><ul>"
        yield from (f"<li>{escape(failure.label)}</li>" for failure in failures[:MAX_ROWS])
        if len(failures) > MAX_ROWS:
            yield f"<li>and {len(failures) - MAX_ROWS:,} more</li>"
        yield f"</ul><pre>{escape(failures[0].error)}</pre></details>"


def _timeline(report: Report) -> Iterator[str]:
    jobs: dict[Span, list[int]] = {}
    for index, result in enumerate(report.results):
        for span in result._spans:
            jobs.setdefault(span, []).append(index)
    if not jobs:
        return
    start, end = min(span.start for span in jobs), max(span.end for span in jobs)
    scale = _WIDTH / max(end - start, 1e-3)
    lanes = {lane: row for row, lane in enumerate(sorted({(span.node, span.core) for span in jobs}))}
    totals: Counter[str] = Counter()
    for span in jobs:
        totals.update({span.phase: span.end - span.start})

    yield "<h2>Timeline</h2><p>Core seconds by phase:"
    for phase, colour in _COLOURS.items():
        if phase in totals:
            yield f'<span class="key" style="background:{colour}"></span>{phase} {totals[phase]:.1f}'
    height = len(lanes) * _LANE
    yield f'</p><svg viewBox="0 0 1000 {height + 20}" role="img" aria-label="What each core did, over time">'
    for (node, core), row in lanes.items():
        yield f'<text x="0" y="{row * _LANE + 11}">{escape(node[:10])} #{core}</text>'
    for span in heapq.nlargest(MAX_BARS, jobs, key=lambda span: span.end - span.start):
        what = (
            str(report.results[jobs[span][0]].job)
            if len(jobs[span]) == 1
            else f"a batch of {len(jobs[span])}"
        )
        yield (
            f'<rect x="{_LEFT + (span.start - start) * scale:.1f}" y="{lanes[span.node, span.core] * _LANE}" '
            f'width="{max((span.end - span.start) * scale, 0.3):.1f}" height="{_LANE - 2}" '
            f'fill="{_COLOURS.get(span.phase, "#cc79a7")}">'
            f"<title>{escape(span.phase)}, {span.end - span.start:.2f} s: {escape(what)}</title></rect>"
        )
    for tick in range(6):
        place = f'x="{_LEFT + _WIDTH * tick / 5:.0f}" y="{height + 14}" text-anchor="middle"'
        yield f"<text {place}>{(end - start) * tick / 5:.1f} s</text>"
    yield "</svg>"
    if len(jobs) > MAX_BARS:
        yield f"<p>The longest {MAX_BARS:,} of {len(jobs):,} steps are drawn.</p>"


def _slowest(report: Report) -> Iterator[str]:
    slowest = heapq.nlargest(MAX_ROWS, report.results, key=lambda result: sum(result.seconds.values()))
    headings = "".join(f"<th>{name}</th>" for name in ("job", "GPU", "status", *_COLOURS, "total"))
    yield "<h2>Slowest jobs</h2><p>In seconds. A batch's time is shared among its jobs.</p>"
    yield f"<table><tr>{headings}</tr>"
    for result in slowest:
        seconds = [*(result.seconds.get(phase, 0) for phase in _COLOURS), sum(result.seconds.values())]
        cells = [str(result.job), result.gpu, result.status, *(f"{s:.2f}" if s else "" for s in seconds)]
        yield "<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in cells) + "</tr>"
    yield "</table>"
