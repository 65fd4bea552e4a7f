"""The summary of how much of a program ran under a simulated GPU."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tlpool.wording import counted

if TYPE_CHECKING:
    from tlpool.process.coverage import Coverage, Site

_MAX_CAUSES = 20
_MAX_PARTS = 3
_MAX_INVENTIONS = 10


def lines(coverage: "Coverage", gpu: str) -> Iterator[str]:
    tests, processes = coverage.total["test"], coverage.total["process"]
    counts = [f"{coverage.ended['test']:,} of {counted(tests, 'test')}"] * bool(tests or coverage.skipped)
    if not counts or coverage.ended["process"] < processes:
        counts.append(f"{coverage.ended['process']:,} of {processes:,} process{'es' * (processes != 1)}")
    yield f"Under a simulated {gpu}, {' and '.join(counts)} ran to the end."
    if coverage.skipped:
        yield f"Not counted, since they were skipped: {coverage.skipped.total():,}"
        for reason, count in coverage.skipped.most_common(_MAX_PARTS):
            yield f"  {count:,}: {reason}"
        yield from more(len(coverage.skipped) - _MAX_PARTS, "  ", "reason")
    if coverage.stops:
        yield "These stopped early, so their later kernels were not seen:"
    stops = sorted(coverage.stops.items(), key=lambda stop: -len(stop[1]))
    for site, parts in stops[:_MAX_CAUSES]:
        yield f"  {site}"
        yield from (f"    {part}" for part in parts[:_MAX_PARTS])
        yield from more(len(parts) - _MAX_PARTS, "    ")
    yield from more(len(stops) - _MAX_CAUSES, "  ", "cause")
    if inventions := coverage.inventions:
        yield f"Values were invented at {counted(len(inventions), 'place')}:"
        yield from (f"  {site}" for site in sorted(inventions, key=_rank)[:_MAX_INVENTIONS])
        yield from more(len(inventions) - _MAX_INVENTIONS, "  ")


def _rank(site: "Site") -> tuple[bool, str, int]:
    """Those that seldom decide a kernel come last."""
    return site.what.startswith(("a comparison", "a timing", "a kernel's")), site.file, site.line


def more(count: int, indent: str, noun: str = "") -> list[str]:
    return (
        [f"{indent}and {counted(count, f'more {noun}') if noun else f'{count:,} more'}"] if count > 0 else []
    )
