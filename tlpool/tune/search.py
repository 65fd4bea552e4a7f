"""Which configs of a space to try. A search does no I/O, so it can be replayed against a table."""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from tlpool.results import Artifact, Trial
from tlpool.sources.space import LISTABLE, Config, Point, Space, texts
from tlpool.tune.evidence import Evidence, Observation

if TYPE_CHECKING:
    from tlpool.tune.model import Model

_RATED = 4000  # in a space up to this size, the model rates every config
_SAMPLED = 1000  # in a larger one, so many at random, and as many near the best
_DRAWS = 10_000
_MOST_DRAWS = 300_000  # before a space whose constraints allow little counts as used up
_LEADERS = 8
_MIN_RESULTS = 3
_EARLIER_CASES = 2
_LOCAL_EVERY = 3  # every third config is a neighbour of the best
_STEPS = 8  # a step along a longer axis skips values


class Search(Protocol):
    size: int  # of its space. It is an upper bound if the space was never listed

    def ask(self, n: int) -> list[Config]:
        """Configs that were not asked for before. Fewer than `n` means that no more are to be found."""

    def tell(self, trial: Trial, artifact: Artifact | None = None) -> None:
        """`trial.config` is the very object that `ask` gave."""


class ExhaustiveSearch:
    def __init__(self, configs: Sequence[Config]) -> None:
        self.size, self._left = len(configs), iter(configs)

    def ask(self, n: int) -> list[Config]:
        return list(itertools.islice(self._left, n))

    def tell(self, trial: Trial, artifact: Artifact | None = None) -> None:
        pass


class GuidedSearch:
    def __init__(
        self, space: Space, seed: int, shape: Sequence[float] = (), earlier: Sequence["GuidedSearch"] = ()
    ) -> None:
        """`earlier` are the searches of the kernel's other cases, and `shape` tells how near each one is."""
        self._space, self._shape, self._rng = space, tuple(shape), random.Random(seed)
        # Cases share their points, or each would hold megabytes of equal ones.
        self._kept: dict[Point, Point] = earlier[0]._kept if earlier else {}
        self._all = [self._kept.setdefault(p, p) for p in space.points()] if space.size <= LISTABLE else None
        self.size = space.size if self._all is None else len(self._all)
        self._asked: dict[Point, Config] = {}
        self._points: dict[int, Point] = {}  # by the id of a config, which need not be hashable
        self._outcomes: dict[Point, Observation] = {}
        self._suggested: deque[Point] = deque()
        alike = [other for other in reversed(earlier) if len(other._shape) == len(self._shape)]
        self._earlier = sorted(alike, key=lambda other: math.dist(other._shape, shape))[:_EARLIER_CASES]
        self._model: Model | None = None

    def suggest(self, configs: Iterable[Mapping[str, str]]) -> None:
        """Have these asked for first, in place of earlier suggestions. They are given by their `texts`."""
        points = (self._space.point(config) for config in configs)
        self._suggested = deque(p for p in points if p is not None and self._space.config(p) is not None)

    def nearest(self, hint: Mapping[str, Any]) -> Config | None:
        """The config that is most like a hint, which may lack parameters or have values of its own."""
        axes = list(self._space.axes.items())
        named = [(at, axis, hint[name]) for at, (name, axis) in enumerate(axes) if name in hint]
        gaps = [(at, [_gap(value, wanted) for value in axis]) for at, axis, wanted in named]
        closest = {at: gap.index(min(gap)) for at, gap in gaps}
        points = self._random(_RATED, _DRAWS)
        moved = (tuple(closest.get(at, place) for at, place in enumerate(point)) for point in points)
        points += [point for point in moved if self._space.config(point) is not None]
        if not (points and gaps):
            return None
        return self._space.config(min(points, key=lambda point: sum(gap[point[at]] for at, gap in gaps)))

    def ask(self, n: int) -> list[Config]:
        batch: list[Config] = []
        while self._suggested and len(batch) < n:
            if (point := self._suggested.popleft()) not in self._asked:
                batch.append(self._take(point))
        if self._earlier and not self._outcomes and len(batch) < n:
            winner = self._evidence_of(self._earlier[0]).ranked()[:1]
            batch += [self._take(point) for point in winner if self._is_new(point)]
        return batch + [self._take(point) for point in self._choose(n - len(batch))]

    def tell(self, trial: Trial, artifact: Artifact | None = None) -> None:
        self._outcomes[self._points[id(trial.config)]] = Observation.of(trial, artifact)

    def _take(self, point: Point) -> Config:
        config = self._space.config(point)
        assert config is not None
        self._asked[point], self._points[id(config)] = config, point
        return config

    def _choose(self, n: int) -> list[Point]:
        if not n:
            return []
        evidence = [Evidence(0.0, self._outcomes), *map(self._evidence_of, self._earlier)]
        is_timed = any(case.ranked() for case in evidence)
        if not is_timed or sum(len(case.outcomes) for case in evidence) < _MIN_RESULTS:
            return self._random(n, _MOST_DRAWS)
        if self._all is None or self.size > _RATED:
            leaders = [point for case in evidence for point in case.ranked()[:_LEADERS]]
            near = (point for point in [*leaders, *self._near(leaders)] if self._is_new(point))
            candidates = list(dict.fromkeys([*near, *self._random(_SAMPLED, _DRAWS)]))
            if len(candidates) < n:
                candidates = list(dict.fromkeys([*candidates, *self._random(n, _MOST_DRAWS)]))
        else:
            candidates = [point for point in self._all if point not in self._asked]
        if len(candidates) <= n:
            return candidates
        if self._model is None:
            from tlpool.tune.model import Model  # scikit-learn takes a second to import

            self._model = Model(self._space.axes, self._rng.getrandbits(31))
        pending = [point for point in self._asked if point not in self._outcomes]
        neighbours = self._neighbours(evidence)
        others = [point for point in candidates if point not in neighbours]
        share = (len(self._asked) % _LOCAL_EVERY + n) // _LOCAL_EVERY if evidence[0].ranked() else n
        local = max(min(share, len(neighbours)), n - len(others))
        return self._model.choose(evidence, pending, [(neighbours, local), (others, n - local)])

    def _neighbours(self, evidence: Sequence[Evidence]) -> list[Point]:
        """One step from the best, which is the nearest case's at first. The model smooths such steps over."""
        best = next(point for case in evidence for point in case.ranked())
        failed = {point for case in evidence for point, each in case.outcomes.items() if not each.latency_ms}
        steps = (
            (*best[:at], place, *best[at + 1 :])
            for at, size in enumerate(map(len, self._space.axes.values()))
            for place in (best[at] + sign * max(size // _STEPS, 1) for sign in (-1, 1))
            if 0 <= place < size
        )
        return [point for point in steps if point not in failed and self._is_new(point)]

    def _evidence_of(self, other: "GuidedSearch") -> Evidence:
        points = (self._space.point(texts(other._asked[point])) for point in other._outcomes)
        pairs = zip(points, other._outcomes.values(), strict=True)
        distance = math.dist(other._shape, self._shape)
        return Evidence(distance, {point: outcome for point, outcome in pairs if point is not None})

    def _is_new(self, point: Point) -> bool:
        return point not in self._asked and self._space.config(point) is not None

    def _random(self, n: int, draws: int) -> list[Point]:
        if self._all is not None:
            left = [point for point in self._all if point not in self._asked]
            return self._rng.sample(left, min(n, len(left)))
        found: dict[Point, None] = {}
        for point in self._space.sample(self._rng, draws):
            if point not in self._asked:
                found[point] = None
            if len(found) == n:
                break
        return list(found)

    def _near(self, leaders: Sequence[Point]) -> Iterator[Point]:
        """A leader with a few parameters changed, mostly by little."""
        rng, sizes = self._rng, [len(axis) for axis in self._space.axes.values()]
        for _ in range(_SAMPLED):
            point = list(rng.choice(leaders))
            for at in rng.choices(range(len(point)), k=rng.randint(1, 3)):
                step = rng.choice((-1, 1)) * round(sizes[at] ** rng.random() ** 2)
                point[at] = min(max(point[at] + step, 0), sizes[at] - 1)
            yield tuple(point)


def _gap(value: Any, wanted: Any) -> float:
    if isinstance(value, int | float) and isinstance(wanted, int | float):
        return abs(math.asinh(value) - math.asinh(wanted))
    return float(value != wanted)
