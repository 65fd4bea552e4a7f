"""For the HTML report: how a case's best latency fell over time, and what each parameter does to it."""

import math
from collections.abc import Iterator
from html import escape

from tlpool.results import Tuned
from tlpool.sources.space import ABSENT, text

MAX_VALUES = 16  # of each parameter
MAX_PARAMETERS = 24

_LEFT, _WIDTH = 110, 870


def progress(tuned: Tuned) -> Iterator[str]:
    if len(steps := tuned._progress) < 2:
        return
    low, high, end = steps[-1][1] / 1.02, steps[0][1] * 1.02, steps[-1][0]

    def x(seconds: float) -> str:
        return f"{_LEFT + _WIDTH * seconds / end:.1f}"

    def y(ms: float) -> str:
        return f"{150 - 140 * math.log(ms / low) / math.log(high / low):.1f}"

    yield "<h3>Best latency against time</h3>"
    yield '<svg viewBox="0 0 1000 175" role="img" aria-label="The best latency so far, over time">'
    for tick in range(5):
        ms, seconds = low * (high / low) ** (tick / 4), end * tick / 4
        yield f'<path d="M{_LEFT} {y(ms)}h{_WIDTH}" stroke="#8884"/>'
        yield f'<text x="{_LEFT - 8}" y="{y(ms)}" dy="4" text-anchor="end">{ms:.4g} ms</text>'
        yield f'<text x="{x(seconds)}" y="168" text-anchor="middle">{seconds:.1f} s</text>'
    line = f"M{x(steps[0][0])} {y(steps[0][1])}" + "".join(f"H{x(at)}V{y(ms)}" for at, ms in steps[1:])
    yield f'<path d="{line}" fill="none" stroke="#0072b2" stroke-width="2"/></svg>'


def effects(tuned: Tuned) -> Iterator[str]:
    """The best with each value, and not the mean, which a guided search would skew."""
    names = dict.fromkeys(name for trial in tuned.trials for name in trial.config)
    tables = {name: values for name in names if len(values := _latencies(tuned, name)) > 1}
    if not tables or not tuned.latency_ms:
        return
    fastest = min(trial.latency_ms or math.inf for trial in tuned.trials)
    yield "<h3>Each parameter's effect</h3>"
    yield "<p>A bar is the speed of the best config with that value. What matters most comes first.</p>"
    headings = ("value", "", "best ms", "slower", "tried", "failed")
    yield "<table><tr>" + "".join(f"<th>{heading}</th>" for heading in headings) + "</tr>"
    weight = {
        name: max(min(ms) for ms in values.values() if min(ms) < math.inf) for name, values in tables.items()
    }
    for name in sorted(tables, key=lambda name: -weight[name])[:MAX_PARAMETERS]:
        for value, latencies in sorted(tables[name].items(), key=lambda item: min(item[1]))[:MAX_VALUES]:
            best = min(latencies)
            bar = f'<div style="width:{16 * fastest / best:.2f}em;height:.8em;background:#0072b2"></div>'
            timing = (f"{best:.4g}", f"{best / fastest - 1:+.1%}") if best < math.inf else ("", "")
            cells = (escape(f"{name} = {value}"), bar, *timing, len(latencies), latencies.count(math.inf))
            yield "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells) + "</tr>"
    yield "</table>"


def _latencies(tuned: Tuned, name: str) -> dict[str, list[float]]:
    """By the parameter's value. A failure is infinitely slow."""
    found: dict[str, list[float]] = {}
    for trial in tuned.trials:
        value = trial.config.get(name, ABSENT)
        found.setdefault("its default" if value is ABSENT else text(value), []).append(
            trial.latency_ms or math.inf
        )
    return found
