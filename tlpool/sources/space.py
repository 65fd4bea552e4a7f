"""The configs of one case. A space may be far too large to list, so it can also be sampled."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

Config = dict[str, Any]
Point = tuple[int, ...]  # for each parameter, the place of its value on its axis

ABSENT = ...  # the value of a parameter in a listed config that does not give it
LISTABLE = 100_000  # even a guided search lists a space up to this size
MAX_PARAMETERS = 100  # of a space that is sampled


@dataclass(frozen=True)
class Space:
    """Each listed config with each point of the grid, if it is allowed."""

    listed: Sequence[Config] = ({},)
    grid: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    allows: Callable[[Config], bool] = lambda config: True

    @property
    def size(self) -> int:
        """What is not allowed counts too."""
        return len(self.listed) * math.prod(map(len, self.grid.values()))

    def __iter__(self) -> Iterator[Config]:
        points = itertools.product(self.listed, *self.grid.values())
        return filter(self.allows, (self._joined(config, rest) for config, *rest in points))

    @functools.cached_property
    def axes(self) -> dict[str, list[Any]]:
        """Each parameter's distinct values. Those of the listed configs come first."""
        names = dict.fromkeys(name for config in self.listed for name in config)
        values = {name: [config.get(name, ABSENT) for config in self.listed] for name in names}
        return {
            name: list({text(value): value for value in axis}.values())
            for name, axis in {**values, **self.grid}.items()
        }

    def config(self, point: Point) -> Config | None:
        """None if it is not listed, or not allowed."""
        first = len(point) - len(self.grid)
        if (listed := self._by_point.get(point[:first])) is None:
            return None
        rest = [self.axes[name][at] for name, at in zip(self.grid, point[first:], strict=True)]
        return config if self.allows(config := self._joined(listed, rest)) else None

    def point(self, texts: Mapping[str, str]) -> Point | None:
        """Of a config that is given by its `texts`. None if one of its values is on no axis."""
        try:
            return tuple(places[texts.get(name, text(ABSENT))] for name, places in self._places.items())
        except KeyError:
            return None

    def points(self) -> Iterator[Point]:
        places = [range(len(self.axes[name])) for name in self.grid]
        every = (start + rest for start in self._by_point for rest in itertools.product(*places))
        return (point for point in every if self.config(point) is not None)

    def sample(self, rng: random.Random, draws: int) -> Iterator[Point]:
        """Those of so many random points that are allowed."""
        starts, sizes = list(self._by_point), [len(self.axes[name]) for name in self.grid]
        drawn = ((*rng.choice(starts), *map(rng.randrange, sizes)) for _ in range(draws))
        return (point for point in drawn if self.config(point) is not None)

    def _joined(self, listed: Config, rest: Sequence[Any]) -> Config:
        return {**listed, **dict(zip(self.grid, rest, strict=True))} if rest else listed

    @functools.cached_property
    def _places(self) -> dict[str, dict[str, int]]:
        return {name: {text(value): at for at, value in enumerate(axis)} for name, axis in self.axes.items()}

    @functools.cached_property
    def _by_point(self) -> dict[Point, Config]:
        names = [name for name in self.axes if name not in self.grid]
        return {
            tuple(self._places[name][text(config.get(name, ABSENT))] for name in names): config
            for config in self.listed
        }


def text(value: Any) -> str:
    """Equal for the same value only. Python's == would take 1, 1.0 and true for one another."""
    if isinstance(value, dict):
        return f"{{{','.join(sorted(f'{name!r}:{text(item)}' for name, item in value.items()))}}}"
    if isinstance(value, tuple | list):
        return f"[{','.join(map(text, value))}]"
    return repr(value)


def texts(config: Mapping[str, Any]) -> dict[str, str]:
    return {name: text(value) for name, value in config.items()}
