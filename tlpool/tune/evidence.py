"""What a guided search has learned of its configs."""

from collections.abc import Mapping
from typing import NamedTuple

from tlpool.results import Artifact, Trial, TrialStatus
from tlpool.sources.space import Point

FACTS = ("registers", "spills", "shared_memory", "threads")


class Observation(NamedTuple):
    latency_ms: float | None  # None for any failure
    facts: tuple[int, ...] | None  # None if it did not build
    is_pruned: bool

    @classmethod
    def of(cls, trial: Trial, artifact: Artifact | None) -> "Observation":
        facts = tuple(getattr(artifact, name) or 0 for name in FACTS) if artifact else None
        return cls(trial.latency_ms, facts, trial.status is TrialStatus.PRUNED)


class Evidence(NamedTuple):
    """The outcomes of one case."""

    distance: float  # of its shape from that of the case that is being searched
    outcomes: Mapping[Point, Observation]

    def ranked(self) -> list[Point]:
        """The configs that ran, best first."""
        timed = [(each.latency_ms, point) for point, each in self.outcomes.items() if each.latency_ms]
        return [point for _, point in sorted(timed)]
