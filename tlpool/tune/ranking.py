"""How one case's configs rank, from what is known so far. Pure logic."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from tlpool.core.measurement import Measurement
from tlpool.results import Trial, TrialStatus

CLEAR_LOSER = 1.5  # times the best latency
CONTENDER = 1.15
MAX_FINALISTS = 8
FINALISTS_PER_GPU = 2


class Ranking:
    def __init__(self, configs: Sequence[Mapping[str, Any]] = ()) -> None:
        self.configs = list(configs)
        self._unrun: dict[int, Trial] = {}  # configs that never reach a GPU
        self._sharing: dict[str, list[int]] = {}  # the configs that give each key
        self._ran: dict[str, Measurement] = {}
        self._final: dict[str, Measurement] = {}
        self._resumed: set[str] = set()
        self.best: float | None = None
        self.untried = len(configs)

    def add(self, configs: Sequence[Mapping[str, Any]]) -> int:
        """Returns the first one's index."""
        self.configs += configs
        self.untried += len(configs)
        return len(self.configs) - len(configs)

    def rule_out(self, index: int, status: TrialStatus, error: str | None, key: str | None = None) -> Trial:
        self._unrun[index] = Trial(config=self.configs[index], status=status, error=error, key=key)
        self.untried -= 1
        return self._unrun[index]

    def enter(self, index: int, key: str) -> bool:
        """Whether this is the key's first config, so that it has to be measured."""
        self._sharing.setdefault(key, []).append(index)
        self.untried -= key in self._ran
        return len(self._sharing[key]) == 1

    def record(self, key: str, ran: Measurement, resumed: bool = False) -> None:
        """Also takes the later failure of a finalist."""
        self.untried -= 0 if key in self._ran else len(self._sharing[key])
        self._ran[key] = ran
        (self._resumed.add if resumed else self._resumed.discard)(key)
        if ran.status is TrialStatus.OK:
            self.best = min(_latency(ran), self.best or _latency(ran))

    def record_final(self, results: dict[str, Measurement]) -> None:
        self._final = results

    def bar(self) -> float | None:
        """The latency above which a few launches are enough."""
        return self.best and self.best * CLEAR_LOSER

    def finalists(self) -> list[str]:
        """Cards of one model differ, by their power limits and heat, so each card also sends its own best."""
        ranked = sorted(
            (_latency(ran), key) for key, ran in self._ran.items() if ran.status is TrialStatus.OK
        )
        close = [(latency, key) for latency, key in ranked if latency <= ranked[0][0] * CLEAR_LOSER]
        chosen = {key for latency, key in close[:MAX_FINALISTS] if latency <= close[0][0] * CONTENDER}
        for gpu in {self._ran[key].gpu for _, key in close}:
            own = [(latency, key) for latency, key in close if self._ran[key].gpu == gpu]
            chosen.update(key for latency, key in own[:FINALISTS_PER_GPU] if latency <= own[0][0] * CONTENDER)
        return [key for _, key in close if key in chosen]

    def trials_of(self, key: str) -> list[Trial]:
        if key not in self._ran:
            return []
        ran = self._final.get(key) or self._ran[key]
        timed = ran.status is TrialStatus.OK
        return [
            Trial(
                config=self.configs[index],
                status=ran.status,
                latency_ms=_latency(ran) if timed else None,
                spread_ms=_spread(ran.samples) if timed else None,
                launches=len(ran.samples),
                error=ran.error,
                key=key,
                finalist=key in self._final,
                resumed=key in self._resumed,
            )
            for index in sorted(self._sharing[key])
        ]

    def trials(self) -> list[Trial]:
        """Best first. Finalists lead, since only they were timed side by side; failures keep their order."""
        numbered = [*self._unrun.items()]
        for key, indices in self._sharing.items():
            numbered += zip(sorted(indices), self.trials_of(key), strict=False)
        numbered.sort(key=lambda x: (x[1].latency_ms is None, not x[1].finalist, x[1].latency_ms or 0, x[0]))
        return [trial for _, trial in numbered]


def _latency(ran: Measurement) -> float:
    return statistics.median(ran.samples)


def _spread(samples: Sequence[float]) -> float:
    if len(samples) < 2:
        return 0.0
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return high - low
