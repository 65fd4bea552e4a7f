"""python -m bench.faults: plan the rounds, play them side by side, and print the table."""

import contextlib
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import psutil
import typer
from typer import Option

from bench.faults import disks, journal, plan, remote
from bench.faults.round import Tally
from tests.support import s3, stock
from tlpool.adapter.releases import known

ROUNDS_PER_CORE = 3  # a round waits for frozen processes and time-outs more than it computes
ROUND_BYTES = 3 << 30
PASSES = 3  # the later ones make up for faults that struck nothing


class Player:
    def __init__(self, folder: Path, mounts: bool, at_once: int, stack: contextlib.ExitStack) -> None:
        self._folder, self._mounts, self._at_once, self._stack = folder, mounts, at_once, stack
        self._running: dict[subprocess.Popen, tuple[plan.Planned, float]] = {}
        # Nothing of the developer's own set-up is used, and least of all their credentials.
        self._env = {
            name: value
            for name, value in s3.without_credentials(os.environ).items()
            if not name.startswith(("TLPOOL_", "TILELANG_"))
        }
        self._code = _digest(
            [file.read_bytes() for part in ("tlpool", "bench/faults") for file in _sources(part)]
        )

    def play(self, rounds: Sequence[plan.Planned]) -> Iterator[dict]:
        """Yields each round as it ends."""
        waiting = list(rounds)
        try:
            while waiting or self._running:
                if waiting and len(self._running) < self._at_once:
                    self._start(waiting.pop(0))
                    continue
                time.sleep(0.2)
                yield from [self._finish(each) for each in list(self._running) if each.poll() is not None]
        finally:
            for process in self._running:
                process.stdin.close()  # which tells it to end all that it started
            for process in self._running:
                process.wait()

    def _start(self, planned: plan.Planned) -> None:
        if planned.area == "remote" and remote.SERVER not in self._env:
            self._env[remote.SERVER] = json.dumps(vars(self._stack.enter_context(s3.server())))
        folder = self._folder / f"round-{planned.number}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        arguments = {"folder": str(folder), "mounts": self._mounts, **asdict(planned)}
        del arguments["number"]
        command = [*disks.UNSHARE * self._mounts, sys.executable, "-m", "bench.faults.play"]
        if planned.area != "cluster":  # Ray lowers its workers' priority, and gives a node only 30 s to start
            command = ["nice", "-n", "19", *command]
        with (folder / "log").open("a") as log:
            streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            process = subprocess.Popen(
                [*command, json.dumps(arguments)], cwd=stock.ROOT, env=self._env, process_group=0, **streams
            )
        self._running[process] = planned, time.monotonic()

    def _finish(self, process: subprocess.Popen) -> dict:
        planned, started = self._running.pop(process)
        process.stdin.close()
        folder, seconds = self._folder / f"round-{planned.number}", round(time.monotonic() - started)
        try:
            tally = json.loads((folder / "tally.json").read_text())
        except FileNotFoundError:
            broke = f"the round broke: {(folder / 'log').read_text()[-2000:]}"
            tally = asdict(Tally(violations=[broke]))
        print(
            f"round {planned.number} ({planned.area}): {len(tally['landed'])} of {len(planned.faults)} "
            f"faults landed in {seconds} s",
            *(f"  VIOLATION: {violation}" for violation in tally["violations"]),
            *[f"  Its files are in {folder}. Add --replay {planned.number} to play it alone."]
            * bool(tally["violations"]),
            sep="\n",
            flush=True,
        )
        (folder / "log").replace(folder.with_suffix(".log"))
        if not tally["violations"]:
            shutil.rmtree(folder)
        return {**asdict(planned), **tally, "seconds": seconds, "code": self._code}


def _sources(part: str) -> list[Path]:
    return sorted((stock.ROOT / part).rglob("*.py"))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:8]


def _passes(seed: int, faults: list[plan.Fault], book: journal.Journal) -> Iterator[list[plan.Planned]]:
    """Each is planned when the one before it is in the journal."""
    first = 0
    for _ in range(PASSES):
        yield (rounds := plan.rounds(seed, faults, first))
        first += len(rounds)
        faults = journal.missed([book.rounds[each.number] for each in rounds if each.number in book.rounds])


def main(
    seed: int = 1,
    faults: Annotated[int, Option(min=1, help="How many are to land.")] = 2000,
    area: Annotated[list[str] | None, Option(help=f"Only these: {', '.join(plan.AREAS)}.")] = None,
    kind: Annotated[list[str] | None, Option(help="Only kinds with this text in their name.")] = None,
    results: Annotated[Path | None, Option(help="The journal's folder. Default: under build/faults.")] = None,
    replay: Annotated[int | None, Option(help="Play only this round, and leave the journal alone.")] = None,
    at_once: Annotated[int | None, Option(min=1, help="Rounds side by side. Default: 3 a core.")] = None,
    mounts: Annotated[bool, Option(help="Fill real disks; else inject ENOSPC.")] = True,
) -> None:
    """Inject faults into real work, and check tlpool's promises. Exits with 1 if one was broken."""
    if unknown := set(area or ()) - plan.AREAS.keys():
        raise typer.BadParameter(f"{min(unknown)} is no area. The areas are: {', '.join(plan.AREAS)}.")
    mounts = mounts and disks.can_mount(stock.ROOT)
    if not (weights := plan.weights(area or (), kind or (), mounts)):
        names = dict.fromkeys(name for _, name in plan.weights(area or (), (), mounts))
        raise typer.BadParameter(f"no such kind can be run. The kinds are: {', '.join(names)}.")
    drawn = plan.draw(seed, faults, weights)
    if any(where == "remote" for where, _ in drawn) and not s3.WEED.exists():
        raise typer.BadParameter(f"the area `remote` {s3.MISSING}.")
    settings = {"seed": seed, "faults": faults, "kinds": _digest(weights), "mounts": mounts}
    settings["tilelang"] = str(known.package_folder())
    folder = (results or stock.ROOT / "build" / "faults" / f"{seed}-{faults}-{_digest(settings)}").absolute()
    try:
        book = journal.Journal(folder, settings)
    except ValueError as error:
        raise typer.BadParameter(f"{error}. Give other --results, or remove it.") from None
    cores = len(os.sched_getaffinity(0))
    at_once = at_once or max(
        min(ROUNDS_PER_CORE * cores, psutil.virtual_memory().available // ROUND_BYTES), 1
    )
    print(f"seed {seed}, {faults:,} faults, {cores} cores, {at_once} rounds at once, results in {folder}")
    if not mounts:
        print("No private mounts: only a pool's disks are filled, by injecting ENOSPC into Python's calls.")
    if book.rounds and replay is None:
        print(f"{len(book.rounds)} rounds are in its journal, and are not played again.")
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        player = Player(folder if replay is None else folder / "replay", mounts, at_once, stack)
        if replay is None:
            for rounds in _passes(seed, drawn, book):
                for each in player.play([each for each in rounds if each.number not in book.rounds]):
                    book.add(each)
            played = list(book.rounds.values())
        else:
            planned = (each for rounds in _passes(seed, drawn, book) for each in rounds)
            if not (played := list(player.play([each for each in planned if each.number == replay]))):
                raise typer.BadParameter(f"this campaign has no round {replay}.")
    violations, landed = (sum(len(each[field]) for each in played) for field in ("violations", "landed"))
    print("", *journal.table(played), sep="\n")
    for each in played:
        for violation in each["violations"]:
            print(f"VIOLATION in round {each['number']}: {violation.splitlines()[0]}")
    print(f"{landed:,} faults landed, {violations} violations, {time.monotonic() - started:.0f} s")
    raise typer.Exit(int(violations > 0 or not landed))


if __name__ == "__main__":
    typer.run(main)
