"""What Ray costs, how far the scheduler scales, and how fast one caller can gather."""

import functools
import os
import resource
import shutil
import statistics
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from bench import measure
from bench.simulation import Simulation
from tests.support import loopback
from tlpool.cache import entries, notes
from tlpool.cache.store import Cache
from tlpool.core.messages import Built, Entry, Outcome
from tlpool.dispatch import dispatcher
from tlpool.dispatch.gathering import Gathering
from tlpool.results import Status


def ray(folder: Path, count: int, runs: int) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"\n{count} kernels through Ray on loopback, {cores} cores, median of {runs}")

    def timed(name: str, address: str | None) -> tuple[float, str]:
        each = [
            measure.run("tlpool", "mix", count, folder / f"ray-{name}-{turn}", address)
            for turn in range(runs)
        ]
        busy = statistics.median(sum(run.details["phases"].values()) for run in each)
        listed = ", ".join(f"{run.seconds:.1f}" for run in each)
        return statistics.median(run.seconds for run in each), f"({listed}); {busy:.0f} core seconds of work"

    local, details = timed("local", None)
    print(f"  no Ray              {local:6.1f} s        {details}")
    for nodes in (1, 4) if cores >= 4 else (1,):
        with loopback.cluster() as cluster:
            for _ in range(nodes):
                cluster.add("H100", cores // nodes)
            seconds, details = timed(f"{nodes}", cluster.address)
        more = seconds / local - 1
        print(f"  {nodes} x {cores // nodes:2} cores on Ray {seconds:6.1f} s  {more:+4.0%}  {details}")


def simulate(
    folder: Path, count: int, runs: int, jobs: int = 100_000, nodes: int = 125, cores: int = 16
) -> None:
    """With the job times and the rate of gathering that this run has measured."""
    times, rate = _sample(folder).details["jobs"], statistics.median(_gathering_rates(folder, runs))
    simulation = Simulation(times, 1 / rate, jobs, nodes, cores)
    simulation.run()
    seconds, peak = simulation.now, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    busy = simulation.core_seconds / seconds / (nodes * cores)
    print(f"\nSimulation: {jobs:,} jobs on {nodes * cores:,} cores, with {len(times)} measured job times")
    print(f"  {seconds:.1f} simulated s, cores {busy:.1%} busy, peak memory {peak:.2f} GB")
    print(
        f"  the caller gathers for {jobs / rate:.1f} s, at {rate:.0f} kernels a second, "
        f"and schedules for {simulation.scheduling_seconds:.1f} s"
    )


def gathering(folder: Path, count: int, runs: int) -> None:
    rates = _gathering_rates(folder, runs)
    per_kernel = statistics.mean(sum(seconds.values()) for seconds in _sample(folder).details["jobs"])
    rate, each = statistics.median(rates), ", ".join(f"{each:.0f}" for each in rates)
    print(f"\nGathering: {rate:.0f} kernels a second ({each}), the output of {rate * per_kernel:.0f} cores")


def gathering_rate(folder: Path) -> float:
    """The caller's lookup and publishing of each kernel, on real entries under new keys."""
    _sample(folder)
    copies = 1000 * max(2, len(os.sched_getaffinity(0)) // 2)
    source = Cache([folder / "sample"])
    built = entries.read_all(source.root)
    kernels = [entry for entry in built if not entries.is_binary(entry.path)]
    binaries = [entry for entry in built if entries.is_binary(entry.path)]
    cache = Cache([folder / "gathered"])
    cache.open_for_writing()

    def renamed(entry: Entry, key: str) -> Entry:
        return Entry(f"{os.path.dirname(entry.path)}/{key}", entry.files)

    known = [notes.read(source, os.path.basename(entry.path)) for entry in kernels]
    access = Gathering()

    def look_up(number: int) -> Future:
        key, pick = f"{number:064x}", number % len(kernels)
        pair = renamed(kernels[pick], key), renamed(binaries[pick], key)
        request = msgspec.structs.replace(known[pick].request, key=key, entry=pair[0].path)
        assert access.find(cache, "H100", request)[0] is None
        note = msgspec.structs.replace(known[pick], request=request)
        return publishers.submit(publish, note, Built(number, Outcome(Status.BUILT), pair))

    def publish(note: notes.Note, built: Built) -> Path:
        return access.publish(cache, note, msgspec.msgpack.decode(msgspec.msgpack.encode(built), type=Built))

    start = time.monotonic()
    with (
        ThreadPoolExecutor(dispatcher.PUBLISHERS) as publishers,
        ThreadPoolExecutor(dispatcher.READERS) as readers,
    ):
        paths = {future.result() for future in readers.map(look_up, range(copies))}
    seconds = time.monotonic() - start
    access.close()
    assert len(paths) == copies and all(path.is_dir() for path in paths)
    shutil.rmtree(cache.root)
    return copies / seconds


@functools.cache
def _gathering_rates(folder: Path, runs: int) -> list[float]:
    return [gathering_rate(folder) for _ in range(runs)]


@functools.cache
def _sample(folder: Path) -> measure.Run:
    return measure.run("tlpool", "mix", 48, folder / "sample")
