"""What Ray costs, how far the scheduler scales, and how fast one caller can gather."""

import heapq
import itertools
import os
import random
import resource
import shutil
import statistics
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec

from bench import measure
from tests.support import loopback
from tlpool.cache import entries, notes
from tlpool.cache.store import Cache
from tlpool.core.messages import Built, Entry, Outcome
from tlpool.dispatch import dispatcher, scheduler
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
    """The real scheduler with simulated workers, in simulated time, which its own CPU time also takes."""
    times = _sample(folder).details["jobs"]
    chance = random.Random(0)
    queue = scheduler.Scheduler()
    for job in range(jobs):
        queue.submit(job, "H100", 0)
    for node in range(nodes):
        queue.set_worker(f"{node}", ["H100"], cores)
    cost = [chance.choice(times) for _ in range(jobs)]
    free = dict.fromkeys(map(str, range(nodes)), cores)
    steps = {node: deque() for node in free}
    events, order = [], itertools.count()
    latency = 0.005  # each way; an actor call takes about 1 ms
    caller_free = busy = 0.0
    finished = 0

    def at(when: float, *event: object) -> None:
        heapq.heappush(events, (when, next(order), event))

    def tell_scheduler(now: float, change, *args: object) -> None:
        nonlocal caller_free, finished
        start = time.process_time()
        change(*args)
        decisions = queue.decide()
        caller_free = max(caller_free, now) + time.process_time() - start
        for decision in decisions:
            finished += isinstance(decision, scheduler.Finish)
            if isinstance(decision, scheduler.Assign):
                at(caller_free + latency, "arrive", decision, "lower" if decision.key else "elaborate")

    tell_scheduler(0.0, lambda: None)
    while events:
        now, _, (kind, run, step) = heapq.heappop(events)
        if kind == "heard":
            change = {
                "elaborate": (queue.elaborated, run.task, [f"{run.task}"]),
                "lower": (queue.mark_waiting, run.task),
                "finish": (queue.built, run.task),
            }[step]
            tell_scheduler(now, *change)
            continue
        if kind == "arrive":
            steps[run.worker].append((run, step))
        else:
            free[run.worker] += 1
            at(now + latency, "heard", run, step)
            if step == "lower":
                steps[run.worker].appendleft((run, "finish"))
        while free[run.worker] and steps[run.worker]:
            next_run, next_step = steps[run.worker].popleft()
            seconds = cost[int(next_run.key or next_run.task)]
            front = seconds["elaborate"] + seconds["lower"]
            took = sum(seconds.values()) - front if next_step == "finish" else seconds[next_step]
            free[run.worker] -= 1
            busy += took
            at(now + took, "done", next_run, next_step)
    assert finished == jobs
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\nSimulation: {jobs:,} jobs on {nodes * cores:,} cores, with {len(times)} measured job times")
    print(
        f"  {now:.1f} simulated s, cores {busy / now / (nodes * cores):.1%} busy, peak memory {peak:.2f} GB"
    )


def gathering(folder: Path, count: int, runs: int) -> None:
    rates = [gathering_rate(folder) for _ in range(runs)]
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


_samples: dict[Path, measure.Run] = {}


def _sample(folder: Path) -> measure.Run:
    if folder not in _samples:
        _samples[folder] = measure.run("tlpool", "mix", 48, folder / "sample")
    return _samples[folder]
