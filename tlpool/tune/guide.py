"""One case's guided search within a sweep: its allowance of trials, its starting points and its log."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tlpool.cache.store import Cache
from tlpool.jobs import Job, Tensor
from tlpool.results import Artifact, Trial
from tlpool.sources.space import Config, Space, text, texts
from tlpool.tune.search import GuidedSearch
from tlpool.tune.search_log import Asked, SearchLog


class Guides:
    """What the guided searches of a sweep have in common."""

    def __init__(self, cache: Cache, gpu: str, seed: int, fresh: bool) -> None:
        self._cache, self._gpu, self._seed, self._fresh = cache, gpu, seed, fresh
        self._searches: dict[str, list[GuidedSearch]] = {}  # by kernel

    def begin(self, job: Job, space: Space, hints: Sequence[Mapping[str, Any]]) -> "Guide":
        earlier = self._searches.setdefault(kernel_name(job), [])
        shape = [math.asinh(number) / math.log(2) for number in _numbers(job) if math.isfinite(number)]
        earlier.append(search := GuidedSearch(space, self._seed + len(earlier), shape, earlier))
        call = text([kernel_name(job), job.args, dict(job.kwargs), str(job)])
        log = SearchLog(self._cache, self._gpu, self._seed, call, sorted(space.axes))
        starts = [texts(config) for hint in hints if (config := search.nearest(hint))]
        return Guide(search, log, [] if self._fresh else log.read(), starts)


class Guide:
    """A `GuidedSearch` that goes on from where the last one of this case stopped."""

    def __init__(
        self, search: GuidedSearch, log: SearchLog, before: list[Asked], starts: list[dict[str, str]]
    ) -> None:
        self.size = search.size
        self._search, self._log, self._starts = search, log, starts
        self._before = {text(each.config): each for each in before}
        self._asked: dict[str, Asked] = {}
        search.suggest([*starts, *(each.config for each in before)])

    def ask(self, n: int) -> list[Config]:
        configs = self._search.ask(n)
        for config in map(texts, configs):
            self._asked[text(config)] = self._before.get(text(config)) or Asked(config)
        self._log.write(list((self._before | self._asked).values()))
        return configs

    def tell(self, trial: Trial, artifact: Artifact | None = None) -> None:
        self._search.tell(trial, artifact)
        asked = self._asked[text(texts(trial.config))]
        if trial.key and asked.key not in (None, trial.key):
            self._before = {}  # the kernel was edited, so the old path may lead nowhere
            self._search.suggest(self._starts)
        asked.key = trial.key


def kernel_name(job: Job) -> str:
    return kernel_name(job.kernel) if isinstance(job.kernel, Job) else job._name()


def _numbers(value: Any) -> Iterator[float]:
    """The sizes in a call, which tell how near two cases are."""
    if isinstance(value, Job):
        value = [value.kernel, value.args, [value.kwargs[name] for name in sorted(value.kwargs)]]
    if isinstance(value, Tensor):
        yield from value.shape
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _numbers(item)
    elif isinstance(value, int | float):
        yield value
