"""Replay searches against measured tables: `python -m bench.search.replay [SPACE...]`. It needs no GPU.

Each search may try 8% of the space. Every config that it asks for counts, even one that does not build.
Its winner is chosen as a sweep's is, and judged by the table's second timing where there is one.
"""

import argparse
import csv
import json
import math
import random
import sys
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from bench.search.measure import columns
from bench.search.spaces import SPACES
from tlpool import Artifact, Status, Trial
from tlpool.results import TrialStatus
from tlpool.sources.space import Space, text
from tlpool.tune.evidence import FACTS
from tlpool.tune.pacing import batch_size
from tlpool.tune.ranking import CONTENDER, MAX_FINALISTS
from tlpool.tune.search import GuidedSearch

TABLES = Path(__file__).with_name("tables")
SHARE = 0.08
CORES = 16
CLOSE = 0.02


@dataclass
class Surface:
    """One shape of one table. Its dictionaries are by a config's `text`."""

    name: str
    shape: list[float]
    space: Space
    seen: dict[str, tuple[float | None, Artifact | None, TrialStatus]]
    truth: dict[str, float]

    @property
    def trials(self) -> int:
        return int(len(self.seen) * SHARE)

    def gap(self, tried: list[str]) -> float:
        """How much slower than the best config the winner among these is."""
        ranked = sorted((self.seen[name][0], name) for name in tried if name in self.truth)[:MAX_FINALISTS]
        finalists = [self.truth[name] for ms, name in ranked if ms <= ranked[0][0] * CONTENDER]
        return min(finalists, default=math.inf) / min(self.truth.values()) - 1

    def trials_needed(self, tried: list[str]) -> float:
        return next((n for n in range(1, len(tried) + 1) if self.gap(tried[:n]) <= CLOSE), math.inf)


def surfaces(name: str, folder: Path = TABLES) -> list[Surface]:
    given, found = SPACES[name], []
    configs, finals = given.configs(), json.loads((folder / f"{name}.json").read_text())["finals"]
    with (folder / f"{name}.csv").open() as file:
        rows = {text(configs[int(row["index"])]): row for row in csv.DictReader(file)}
    space = Space(grid=given.grid, allows=lambda config: text(config) in rows)
    for column, tokens in zip(columns(given), given.tokens, strict=True):
        first = {config: float(row[column]) for config, row in rows.items() if row["status"] == "ok"}
        second = {text(configs[int(index)]): ms for index, ms in finals[column].items()}
        drift = median(
            first[config] / ms for config, ms in second.items() if ms
        )  # clocks differ between the two
        truth = first | {config: ms * drift if ms else math.inf for config, ms in second.items()}
        seen = {
            config: (first.get(config), _artifact(row), TrialStatus(row["status"]))
            for config, row in rows.items()
        }
        label = f"{name}, M={tokens}" if tokens else name
        found.append(Surface(label, [math.log2(tokens or 1)], space, seen, truth))
    return found


def _artifact(row: dict) -> Artifact | None:
    facts = {name: int(row[f"used_{name}"]) for name in FACTS if row[f"used_{name}"]}
    return Artifact(status=Status.BUILT, name="main", **facts) if facts else None


def guided(surface: Surface, seed: int, earlier: list | None = None, trials: int = 0) -> list[str]:
    """As on 16 cores: it asks while earlier configs are still under way, and hears of those later."""
    trials, earlier = trials or surface.trials, [] if earlier is None else earlier
    search = GuidedSearch(surface.space, seed + len(earlier), surface.shape, earlier)
    tried, under_way = [], deque()
    while len(tried) < trials:
        under_way += search.ask(
            min(batch_size(CORES, trials, len(under_way)), trials - len(tried) - len(under_way))
        )
        tried.append(text(config := under_way.popleft()))
        ms, artifact, status = surface.seen[tried[-1]]
        search.tell(Trial(config=config, status=status, latency_ms=ms), artifact)
    earlier.append(search)
    return tried


def at_random(surface: Surface, seed: int) -> list[str]:
    return random.Random(seed).sample(list(surface.seen), surface.trials)


def tpe(surface: Surface, seed: int) -> list[str]:
    """It hears each result before it asks again, and pays nothing for a repeat or a config outside the space.

    After three of those in a row, it is given a new config at random.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    axes, spare = surface.space.axes, list(surface.space.points())
    random.Random(seed).shuffle(spare)
    tried, wasted = {}, 0
    while len(tried) < surface.trials:
        if wasted >= 3:
            study.enqueue_trial(dict(zip(axes, spare.pop(), strict=True)))
        trial, config = study.ask(), {}
        for name, axis in axes.items():
            is_ordered = len(axis) > 2
            at = (
                trial.suggest_int(name, 0, len(axis) - 1)
                if is_ordered
                else trial.suggest_categorical(name, (0, 1))
            )
            config[name] = axis[at]
        is_new = text(config) in surface.seen and text(config) not in tried
        tried.update({text(config): None} if is_new else {})
        wasted = 0 if is_new else wasted + 1
        study.tell(trial, surface.seen.get(text(config), [None])[0] or math.inf)
    return list(tried)


SEARCHES = {"guided": guided, "random": at_random, "tpe": tpe}


def _row(label: str, surface: Surface, runs: list[list[str]]) -> str:
    gaps = [surface.gap(tried) for tried in runs]
    needed = median(map(surface.trials_needed, runs))
    figures = f"median {median(gaps):6.1%}, mean {sum(gaps) / len(gaps):6.1%}, worst {max(gaps):6.1%}"
    return f"  {label:14} {figures}; within {CLOSE:.0%} after a median of {needed:g} trials"


def compare(surface: Surface, seeds: range, searches: list[str]) -> None:
    close = sum(ms <= min(surface.truth.values()) * (1 + CLOSE) for ms in surface.truth.values())
    sizes = f"{len(surface.seen):,} configs, {len(surface.truth):,} valid, {close} within {CLOSE:.0%}"
    print(f"{surface.name}: {sizes}; {surface.trials} trials")
    for name in searches:
        print(_row(name, surface, [SEARCHES[name](surface, seed) for seed in seeds]))


def across_shapes(shapes: list[Surface], seeds: range) -> None:
    runs = []
    for seed in seeds:
        earlier = []
        runs.append([guided(surface, seed, earlier) for surface in shapes])
    print("One shape after another:")
    for surface, tried in zip(shapes, zip(*runs, strict=True), strict=True):
        print(_row(surface.name, surface, tried))
    first, *later = zip(*(map(Surface.trials_needed, shapes, run) for run in runs), strict=True)
    later = [median(needed) for needed in later]
    short = [median(each.gap(run[at][: each.trials // 3]) for run in runs) for at, each in enumerate(shapes)]
    print(f"  The later shapes need {sum(later) / len(later) / median(first):.0%} of the first one's trials.")
    print(f"  Medians after {shapes[0].trials // 3} trials: {', '.join(f'{gap:.1%}' for gap in short)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spaces", nargs="*", metavar="SPACE", help=f"{', '.join(SPACES)}; default: all")
    parser.add_argument("--tables", type=Path, default=TABLES, help="the folder that `measure` wrote")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--searches", default=",".join(SEARCHES), help="default: %(default)s")
    parser.add_argument(
        "--each-shape", action="store_true", help="compare on every shape, and not just the last"
    )
    options = parser.parse_args()
    searches, names = options.searches.split(","), options.spaces or list(SPACES)
    if unknown := set(names) - set(SPACES) | set(searches) - set(SEARCHES):
        parser.error(f"no such space or search: {', '.join(unknown)}")
    if missing := [name for name in names if not (options.tables / f"{name}.json").exists()]:
        parser.error(
            f"{options.tables} has no table of {', '.join(missing)}. Run bench.search.measure on a GPU."
        )
    sys.stdout.reconfigure(line_buffering=True)
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    for name in names:
        shapes = surfaces(name, options.tables)
        for surface in shapes if options.each_shape else shapes[-1:]:
            compare(surface, seeds, searches)
        if len(shapes) > 1:
            across_shapes(shapes, seeds)
            across_shapes(shapes[::-1], seeds)


if __name__ == "__main__":
    main()
