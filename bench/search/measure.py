"""Measure whole spaces on this machine's GPU: `python -m bench.search.measure FOLDER [SPACE...]`.

For each space, NAME.csv gets a row for each config as it is measured, and a rerun goes on from there.
Configs come in a random order, so an unfinished table is a fair sample. NAME.json names the card, and has
the best configs of each shape timed again in turns, as a sweep's finalists are.
"""

import argparse
import csv
import json
import queue
import random
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median

import tlpool
from bench.search.spaces import SPACES, Space, gemm_inputs
from tlpool.adapter import environment
from tlpool.core import gpus
from tlpool.core.measurement import Candidate, Launch
from tlpool.core.messages import JobEnvironment
from tlpool.dispatch.executor import cancel_all
from tlpool.fleet.gpu_connection import local_gpus
from tlpool.pool import executor_of
from tlpool.process import capacity
from tlpool.results import headline
from tlpool.tune import pruning, steps
from tlpool.tune.case import LAUNCHES
from tlpool.tune.evidence import FACTS
from tlpool.tune.gpu_runner import GpuRunner, as_measurement
from tlpool.tune.ranking import CLEAR_LOSER
from tlpool.tune.spec import TuneSpec

RETIMED = 16
KERNELS_PER_TURN = 64  # of each shape, since a change of shape costs new inputs


def columns(space: Space) -> list[str]:
    return [f"ms_{tokens}" if tokens else "ms" for tokens in space.tokens]


class Table:
    """One space's measurement. Its builds start at once, and wait their turn in the pool."""

    def __init__(
        self, space: Space, file: Path, pool: tlpool.Pool, profile: gpus.Profile, priority: int
    ) -> None:
        self.space, self.file, self.pool, self.profile = space, file, pool, profile
        self.job, self.configs = tlpool.Job(space.kernel, kwargs=space.arguments), space.configs()
        whole = file.read_text().rpartition("\n")[0].splitlines() if file.exists() else []
        self.rows = {int(row["index"]): row for row in csv.DictReader(whole)}
        self.cases, self.results, self.built = {}, {}, queue.SimpleQueue()
        self.best, self.failures, self.futures = {}, 0, []
        for column, tokens in zip(columns(space), space.tokens, strict=True):
            spec = TuneSpec.checked(
                self.job, None, space.reference, tokens and partial(gemm_inputs, tokens), None, None
            )
            self.cases[column] = steps.open_case(executor_of(pool).packer(profile), spec)
        for index in random.Random(0).sample(range(len(self.configs)), len(self.configs)):
            if index not in self.rows:
                self.futures.append(self.build(index, priority))
                self.futures[-1].add_done_callback(lambda done, at=index: self.built.put((at, done)))

    def build(self, index: int, priority: int):
        return self.pool.submit(Candidate.of(self.job, self.configs[index]), priority=priority)

    def measure(self, runner: GpuRunner, limits: dict, artifacts: dict, ends: float) -> None:
        names = ["index", *self.space.grid, "status", "build_seconds", *(f"used_{name}" for name in FACTS)]
        with self.file.open("w", newline="", buffering=1) as file:
            writer = csv.DictWriter(file, [*names, *self.cases, "error"], lineterminator="\n")
            writer.writeheader()
            writer.writerows(self.rows.values())
            while (left := len(self.configs) - len(self.rows)) and time.monotonic() < ends:
                turn = [self.built.get() for _ in range(min(left, KERNELS_PER_TURN))]
                self.results.update((index, future.result()) for index, future in turn)
                rows = {index: self._row(index, limits) for index, _ in turn}
                for place, column in enumerate(self.cases):
                    for index, row in rows.items():
                        if row["status"] == "ok" and time.monotonic() < ends:
                            self._time(runner, artifacts, row, index, column, check=place % 4 == 0)
                whole = {at: row for at, row in rows.items() if row["status"] != "ok" or column in row}
                writer.writerows(whole.values())
                self.rows.update(whole)
                statuses = Counter(row["status"] for row in self.rows.values())
                print(
                    f"{self.file.stem}: {dict(statuses)} of {len(self.configs)}, {self.built.qsize()} waiting"
                )

    def retime(self, runner: GpuRunner, artifacts: dict) -> dict:
        """Milliseconds, or None for a failure, by column and index."""
        best = {column: self._ranked(column)[:RETIMED] for column in self.cases}
        unbuilt = {index for indices in best.values() for index in indices} - self.results.keys()
        for index, future in [(index, self.build(index, 1)) for index in unbuilt]:
            self.results[index] = future.result()
        finals = {}
        for column, indices in best.items():
            keys = {index: self._key(index, artifacts) for index in indices}
            left = list(dict.fromkeys(keys.values()))
            while isinstance(final := runner.final(self.cases[column], left) if left else {}, tuple):
                left.remove(final[0])
            finals[column] = {
                index: round(median(final[key].samples), 6) if key in final else None
                for index, key in keys.items()
            }
        return finals

    def _ranked(self, column: str) -> list[int]:
        valid = [index for index, row in self.rows.items() if row["status"] == "ok"]
        return sorted(valid, key=lambda index: float(self.rows[index][column]))

    def _key(self, index: int, artifacts: dict) -> str:
        (artifact,) = self.results[index].artifacts
        artifacts[artifact.key] = artifact
        return artifact.key

    def _row(self, index: int, limits: dict) -> dict:
        result = self.results[index]
        row = {
            name: axis.index(self.configs[index][name])
            if name == "pass_configs"
            else int(self.configs[index][name])
            for name, axis in self.space.grid.items()
        }
        row.update(index=index, build_seconds=f"{sum(result.seconds.values()):.2f}")
        if not result.ok:
            return {**row, "status": str(result.status), "error": headline(result.error)[:60]}
        (artifact,) = result.artifacts
        row.update({f"used_{name}": getattr(artifact, name) for name in FACTS})
        return {**row, "status": "pruned" if pruning.reason(artifact, limits) else "ok"}

    def _time(
        self, runner: GpuRunner, artifacts: dict, row: dict, index: int, column: str, check: bool
    ) -> None:
        key, best = self._key(index, artifacts), self.best.get(column)
        launch = Launch(key, check, LAUNCHES, best and best * CLEAR_LOSER)
        ran = as_measurement(runner.ask(self.cases[column], key, launch))
        if ran.samples:
            row[column] = f"{median(ran.samples):.5g}"
            self.best[column] = min(median(ran.samples), best or float("inf"))
            return
        row.update(status=str(ran.status), error=headline(ran.error)[:60])
        print(f"{self.configs[index]}, {column}: {ran.status}: {ran.error[:300]}")
        self.failures += 1
        if self.failures == 8 and not self.best:
            raise RuntimeError("No config runs, so the space or its reference is at fault.")


def measure(
    folder: Path, spaces: dict[str, Space], profile: gpus.Profile, seconds: float, cache: str
) -> None:
    began, artifacts = time.monotonic(), {}
    folder.mkdir(parents=True, exist_ok=True)
    connection = local_gpus(profile)[0]
    with tlpool.Pool(profile, cache, workers=max(capacity.default_cores() - 1, 1), timeout=60) as pool:
        try:
            tables = [
                Table(space, folder / f"{name}.csv", pool, profile, -place)
                for place, (name, space) in enumerate(spaces.items())
            ]
            context = JobEnvironment(profile, environment.forwarded())
            runner = GpuRunner(
                connection, context, lambda key: steps.load(executor_of(pool).cache, artifacts[key]), 60, 2
            )
            card = runner.open()
            limits = {**profile.properties, **profile.attributes, **card.limits}
            for table in tables:
                if time.monotonic() > began + seconds:
                    break
                try:
                    table.measure(runner, limits, artifacts, began + seconds)
                except RuntimeError as error:
                    print(f"{table.file.stem} is given up. {error}")
                    cancel_all(table.futures)
                    table.file.unlink()
                    continue
                about = {"card": card.model, "driver": card.driver, "tilelang": version("tilelang")}
                about["finals"] = table.retime(runner, artifacts)
                table.file.with_suffix(".json").write_text(json.dumps(about) + "\n")
                print(f"{table.file.stem} is saved, after {time.monotonic() - began:.0f} s")
        finally:
            connection.close()
            pool.close(cancel=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("spaces", nargs="*", metavar="SPACE", help=f"{', '.join(SPACES)}; default: all")
    parser.add_argument("--seconds", type=float, default=1e9, help="stop then, and time the best again")
    parser.add_argument("--cache-dir", help="default: a cold one")
    options = parser.parse_args()
    if unknown := set(options.spaces) - set(SPACES):
        parser.error(f"no such space: {', '.join(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    spaces = {name: SPACES[name] for name in options.spaces or SPACES}
    with tempfile.TemporaryDirectory() as cold:
        measure(options.folder, spaces, gpus.default(), options.seconds, options.cache_dir or cold)


if __name__ == "__main__":
    main()
