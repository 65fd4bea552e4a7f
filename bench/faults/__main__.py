"""python -m bench.faults: plan the rounds, run them side by side, and print the table."""

import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from bench.faults import disks
from bench.faults.kinds import KINDS
from tests.support import stock

FAULTS_PER_ROUND = 20
RAY_EVERY = 3  # one round in so many is on Ray


def plan(seed: int, count: int, rounds: int, ray: bool, names: list[str]) -> list[dict]:
    """Every kind comes once before any comes twice; after that they come by weight."""
    chance = random.Random(seed)
    kinds = [KINDS[name] for name in names if ray or not KINDS[name].needs_ray]
    deck = chance.sample(kinds, len(kinds))
    while len(deck) < count:
        more = [kind for kind in kinds for _ in range(kind.weight)]
        deck += chance.sample(more, len(more))
    planned = [
        {"seed": chance.getrandbits(32), "ray": ray and number % RAY_EVERY == 0, "faults": []}
        for number in range(rounds)
    ]
    for kind in sorted(deck[:count], key=lambda kind: (not kind.needs_ray, kind.weight)):
        able = [each for each in planned if each["ray"] or not kind.needs_ray]
        # A fault costs about twice as much on Ray, where each loss is followed by a self-test.
        min(able, key=lambda each: (len(each["faults"]) + 1) * (1 + each["ray"]))["faults"].append(kind.name)
    for each in planned:
        chance.shuffle(each["faults"])
    return [each for each in planned if each["faults"]]


def play(folder: Path, planned: dict, mounts: bool) -> dict:
    folder.mkdir()
    arguments = json.dumps({"folder": str(folder), "mounts": mounts, **planned})
    command = [*disks.UNSHARE * mounts, sys.executable, "-m", "bench.faults.round", arguments]
    started = time.monotonic()
    with (folder / "log").open("w") as log:
        subprocess.run(command, cwd=stock.ROOT, stdout=log, stderr=log)
    try:
        tally = json.loads((folder / "tally.json").read_text())
    except FileNotFoundError:
        tally = {"landed": [], "results": 0, "entries": 0, "excused": {}, "violations": ["the round broke"]}
    seconds = time.monotonic() - started
    lines = [
        f"round {folder.name} ({'Ray' if planned['ray'] else 'local'}): {len(tally['landed'])} of "
        f"{len(planned['faults'])} faults landed, {tally['results']} results, {seconds:.0f} s",
        *(f"  VIOLATION: {violation}" for violation in tally["violations"]),
    ]
    if tally["violations"]:
        lines.append((folder / "log").read_text()[-4000:])
    print("\n".join(lines), flush=True)
    return {**tally, "ray": planned["ray"]}


def show(tallies: list[dict]) -> None:
    landed = Counter((name, tally["ray"]) for tally in tallies for name in tally["landed"])
    rows = {name: (landed[name, False], landed[name, True]) for name in KINDS}
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    print("\n| Fault | Local | On Ray | Landed |\n|---|---:|---:|---:|")
    for name, (local, ray) in rows.items():
        if local + ray:
            print(f"| {name} | {local} | {ray} | {local + ray} |")
    results, entries = (sum(tally[field] for tally in tallies) for field in ("results", "entries"))
    print(f"\n{results} results, {entries} entries verified and loaded")
    for reason, count in sum((Counter(tally["excused"]) for tally in tallies), Counter()).items():
        print(f"{count} jobs ended badly and were left to the rerun, because {reason}")
    print(f"{sum(len(tally['violations']) for tally in tallies)} violations")


def main(
    seed: int = 1,
    faults: Annotated[int, Option(min=1, help="How many to inject.")] = 200,
    rounds: Annotated[int | None, Option(min=1, help="Default: one for 20 faults, or one a core.")] = None,
    kind: Annotated[list[str] | None, Option(help="Only kinds with this text in their name.")] = None,
    ray: Annotated[bool, Option(help="Run every third round on a loopback Ray cluster.")] = True,
    mounts: Annotated[bool, Option(help="Fill real disks; else inject ENOSPC.")] = True,
) -> None:
    """Inject faults into real sweeps, and check tlpool's promises. Exits with 1 if one was broken."""
    names = [name for name in KINDS if any(text in name for text in kind or [""])]
    if not any(ray or not KINDS[name].needs_ray for name in names):
        raise typer.BadParameter(f"no such kind can be run. The kinds are: {', '.join(KINDS)}.")
    cores = len(os.sched_getaffinity(0))
    rounds = rounds or max(math.ceil(faults / FAULTS_PER_ROUND), min(cores, faults // 10))
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="faults-") as folder, ThreadPoolExecutor(cores) as threads:
        mounts = mounts and disks.can_mount(Path(folder))
        print(f"seed {seed}, {faults} faults, {rounds} rounds, {cores} cores", flush=True)
        if not mounts:
            print("No private mounts: ENOSPC is injected into Python's calls, and compilers do not meet it.")
        planned = enumerate(plan(seed, faults, rounds, ray, names))
        tallies = list(threads.map(lambda pair: play(Path(folder, str(pair[0])), pair[1], mounts), planned))
    show(tallies)
    print(f"{time.monotonic() - started:.0f} s")
    raise typer.Exit(int(any(tally["violations"] for tally in tallies)))


if __name__ == "__main__":
    typer.run(main)
