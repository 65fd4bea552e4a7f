"""The model behind a guided search. A config's score is its chance of running, times its expected gain.

A first Gaussian process foresees what its build will tell, such as registers and shared memory. From that, a
logistic regression tells whether it fits the card, and a forest learns the other failures. A second process
gives its speed, from its parameters, those facts and the case's shape.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import optimize, special
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern, WhiteKernel
from sklearn.linear_model import LogisticRegression
from threadpoolctl import ThreadpoolController

from tlpool.sources.space import Point
from tlpool.tune.evidence import FACTS, Evidence

Array = Any

# Where fitting starts, and what it is drawn towards.
_PARAMETER_SCALE = 1.5  # a parameter spans 1, and so does a fact
_FACT_SCALE = 2.0
_SHAPE_SCALE = 4.0  # doublings
_NOISE = 0.01  # as a share of the speeds' variance
_PRIOR_SPREAD = 2.0

_MARGIN = 0.04  # a smaller gain counts for nothing, or a search spends its trials on ties

_REFIT_GROWTH = 1.4
_OWN_POINTS = 200
_EARLIER_POINTS = 60
_FITTED_POINTS = 120
_SHORTLIST = 200
_MAX_CATEGORIES = 16
_THREADS = ThreadpoolController()


class Model:
    def __init__(self, axes: Mapping[str, Sequence[Any]], seed: int) -> None:
        self._columns = [_encoded(axis) for axis in axes.values()]
        self._seed = seed
        self._kernel: Any = None
        self._fitted_at = -1.0

    def choose(
        self,
        evidence: Sequence[Evidence],
        pending: Sequence[Point],
        groups: Sequence[tuple[Sequence[Point], int]],
    ) -> list[Point]:
        """From each group of candidates, so many of the most promising. The case's own evidence is first."""
        with _THREADS.limit(limits=1), warnings.catch_warnings():  # the other cores are building
            warnings.simplefilter("ignore")
            return self._choose(evidence, pending, groups)

    def _choose(
        self,
        evidence: Sequence[Evidence],
        pending: Sequence[Point],
        groups: Sequence[tuple[Sequence[Point], int]],
    ) -> list[Point]:
        points, distances, speeds = self._training_set(evidence)
        failed = [point for point, each in evidence[0].outcomes.items() if each.latency_ms is None]
        pending = [*failed[-_OWN_POINTS:], *pending]  # or the process would stay curious about them
        groups = [(pending, len(pending)), *groups]
        candidates = [point for group, _ in groups for point in group]
        plain = self._parameters([*points, *candidates])
        chance, facts = self._foresee(evidence, plain)
        features = np.column_stack([plain, facts, np.zeros(len(plain))])
        known, unknown = features[: len(points)], features[len(points) :]
        known[:, -1], chance = distances, chance[len(points) :]
        process = self._fit(known, speeds, len(evidence[0].outcomes), plain.shape[1])

        mean, deviation = process.predict(unknown, return_std=True)
        noise = process.kernel_.k2.noise_level * speeds.var()
        own = known[distances == 0]
        best = process.predict(own).max() if len(own) else mean.max()
        score = chance * _improvement(mean - best, deviation**2 - noise)
        group_of = np.repeat(np.arange(len(groups)), [len(group) for group, _ in groups])
        ranked = np.argsort(-score, kind="stable")
        rows = np.concatenate(
            [ranked[group_of[ranked] == at][: _SHORTLIST + n] for at, (_, n) in enumerate(groups)]
        )
        mean, covariance = process.predict(unknown[rows], return_cov=True)
        covariance -= noise * np.eye(len(rows))
        taken: list[int] = []
        # Each config that is under way is taken to run as predicted, so that the next goes elsewhere.
        for group in np.repeat(np.arange(len(groups)), [n for _, n in groups]):
            score = chance[rows] * _improvement(mean - best, covariance.diagonal())
            score[taken] = score[group_of[rows] != group] = -1
            taken.append(at := int(score.argmax()))
            covariance -= np.outer(covariance[at], covariance[at]) / (covariance[at, at] + noise + 1e-12)
            best = max(best, mean[at]) if chance[rows[at]] > 0.5 else best
        return [candidates[rows[at]] for at in taken[len(pending) :]]

    def _training_set(self, evidence: Sequence[Evidence]) -> tuple[list[Point], Array, Array]:
        """Speed is the share of its case's best, so that cases compare, and slow configs all look alike."""
        points, distances, speeds = [], [], []
        for place, case in enumerate(evidence):
            ranked = case.ranked()
            latencies = np.array([case.outcomes[point].latency_ms for point in ranked])
            kept = _thinned(len(ranked), _EARLIER_POINTS // place if place else _OWN_POINTS)
            points += [ranked[at] for at in kept]
            distances += [max(case.distance, 0.5) if place else 0.0] * len(kept)
            speeds += [latencies[0] / latencies[at] for at in kept]
        return points, np.array(distances), np.array(speeds)

    def _foresee(self, evidence: Sequence[Evidence], parameters: Array) -> tuple[Array, Array]:
        """For each config, the chance that it runs, and its build's facts on a scale from 0 to 1."""
        outcomes = {point: each for case in evidence[::-1] for point, each in case.outcomes.items()}
        tried, results = self._parameters(list(outcomes)), list(outcomes.values())
        chance, foreseen = np.ones(len(parameters)), np.zeros((len(parameters), len(FACTS)))
        built = [at for at, each in enumerate(results) if each.facts]
        facts = np.log1p([results[at].facts or () for at in built] or [(0,)])
        if (spans := np.ptp(facts, axis=0)).any():
            facts = (facts - facts.min(axis=0)) / np.where(spans, spans, 1)
            # The linear part tells that a larger tile than any yet needs more.
            kernel = DotProduct() + 0.3 * RBF(1.0)
            process = GaussianProcessRegressor(kernel, alpha=1e-3, optimizer=None)
            foreseen = process.fit(tried[built][-_OWN_POINTS:], facts[-_OWN_POINTS:]).predict(parameters)
            if len(set(fitting := [not results[at].is_pruned for at in built])) > 1:
                chance *= LogisticRegression(C=3000).fit(facts, fitting).predict_proba(foreseen)[:, 1]
        unpruned = [at for at, each in enumerate(results) if not each.is_pruned]
        if not all(ran := [results[at].latency_ms is not None for at in unpruned]):
            forest = ExtraTreesRegressor(16, random_state=self._seed)
            chance *= forest.fit(tried[unpruned], ran).predict(parameters)
        return chance**2 + 1e-9, foreseen

    def _fit(self, features: Array, speeds: Array, trials: int, parameters: int) -> Any:
        """Length scales take most of the time, so they are fitted again only when the trials have grown."""
        if trials > self._fitted_at * _REFIT_GROWTH:
            scales = [_PARAMETER_SCALE] * parameters + [_FACT_SCALE] * len(FACTS) + [_SHAPE_SCALE]
            trends = ConstantKernel(0.3) * DotProduct(1, "fixed")  # which hold far from any trial
            prior = ConstantKernel(1.5) * Matern(scales, nu=2.5) + trends + WhiteKernel(_NOISE, (1e-4, 1))
            some = _thinned(len(speeds), _FITTED_POINTS)
            process = GaussianProcessRegressor(
                self._kernel or prior, optimizer=_most_likely(prior.theta), normalize_y=True, alpha=1e-8
            )
            self._kernel, self._fitted_at = process.fit(features[some], speeds[some]).kernel_, trials
        return GaussianProcessRegressor(self._kernel, optimizer=None, normalize_y=True).fit(features, speeds)

    def _parameters(self, points: Sequence[Point]) -> Array:
        places = np.array(points)
        return np.hstack([columns[places[:, at]] for at, columns in enumerate(self._columns)])


def _encoded(axis: Sequence[Any]) -> Array:
    """A row for each value. Numbers go on a log scale from 0 to 1, and others are only equal or not."""
    if len(axis) <= 2:
        return np.arange(len(axis), dtype=float)[:, None][:, : len(axis) - 1]
    numbers = [value for value in axis if isinstance(value, int | float) and math.isfinite(value)]
    if len(numbers) < len(axis) - 1:  # one may be None, or absent
        return np.eye(min(len(axis), _MAX_CATEGORIES))[np.arange(len(axis)) % _MAX_CATEGORIES] * 0.7
    is_number = np.array([isinstance(value, int | float) and math.isfinite(value) for value in axis])
    values = np.full(len(axis), float(min(numbers)))
    values[is_number] = numbers
    logs = np.log(values) if values.min() > 0 else np.log1p(values - values.min())
    columns = np.column_stack([(logs - logs.min()) / (np.ptp(logs) or 1), ~is_number])
    return columns[:, np.ptp(columns, axis=0) > 0]


def _thinned(count: int, most: int) -> list[int]:
    """Places in a ranking: the best, and others evenly."""
    if count <= most:
        return list(range(count))
    return [*range(most // 2), *np.linspace(most // 2, count - 1, most - most // 2, dtype=int)]


def _most_likely(centre: Array) -> Callable[..., tuple[Array, float]]:
    """An optimizer with a log-normal prior. A few dozen trials alone would give wild length scales."""

    def optimizer(objective: Callable[..., Any], start: Array, bounds: Array) -> tuple[Array, float]:
        def penalized(theta: Array) -> tuple[float, Array]:
            value, gradient = objective(theta)
            apart = (theta - centre) / _PRIOR_SPREAD
            return value + (apart**2).sum() / 2, gradient + apart / _PRIOR_SPREAD

        found = optimize.minimize(penalized, start, jac=True, bounds=bounds, options={"maxfun": 15})
        return found.x, found.fun

    return optimizer


def _improvement(lead: Array, variance: Array) -> Array:
    """What a config is expected to gain over the best, beyond the margin."""
    lead = lead - _MARGIN
    deviation = np.sqrt(np.maximum(variance, 1e-12))
    z = lead / deviation
    return lead * special.ndtr(z) + deviation * np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
