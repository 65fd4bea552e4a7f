"""python -m bench.endurance: a pool, or the server, lives through many jobs and must not grow."""

import contextlib
import gc
import os
import tempfile
import time
from collections import Counter
from concurrent.futures import wait
from pathlib import Path
from typing import Annotated, NamedTuple

import psutil
import typer

import tlpool
from bench.faults import layers
from bench.faults.server import ServerRound
from tests.support import loopback
from tlpool.process import system
from tlpool.server import running

STAGES = 10
SETTLED = 2  # stages, after which every pool of threads and of memory has its size
KERNELS = Path(__file__).with_name("faults") / "kernels.py"
# A leak of 1 KiB a job would pass this over 5,000 jobs.
MAX_GROWTH_MIB = 4


class Use(NamedTuple):
    mebibytes: float
    descriptors: int
    processes: int


def planned(number: int) -> tuple[tlpool.Job, float, str]:
    """A job, its deadline, and how it should end. Of 100, most are cheap, and 5 build new kernels."""
    kind = number % 100
    if kind % 20 == 0:
        steps = (number + 1, number + 2) if kind == 0 else (number + 1,)
        return tlpool.Job(f"{KERNELS}:ask", steps), 300, "built"
    if kind == 1:
        return tlpool.Job(f"{KERNELS}:hang"), 0.2, "timeout"
    if kind in (2, 3):
        return tlpool.Job(f"{KERNELS}:hang"), 300, "cancelled"
    if kind % 20 in (4, 5):
        return tlpool.Job(f"{KERNELS}:crash"), 300, "crashed"
    if kind % 20 == 6:
        return tlpool.Job(f"{KERNELS}:litter"), 300, "failed"
    if kind % 2:
        return tlpool.Job(f"{KERNELS}:ask"), 300, "failed"
    return tlpool.Job(f"{KERNELS}:ask", (0,)), 300, "cached"


def run_stage(pool: tlpool.Pool, numbers: range) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    futures = [(pool.submit(job, timeout=timeout), end) for job, timeout, end in map(planned, numbers)]
    # Those that hang hold cores, so they are cancelled first: each when the jobs before it have begun.
    for at, (future, end) in enumerate(futures):
        if end == "cancelled":
            wait([earlier for earlier, its in futures[:at] if its == "timeout"])
            future.cancel()
    for future, end in futures:
        status = "cancelled" if future.cancelled() else future.result().status.value
        outcomes[status if status == end else f"{status} but should be {end}"] += 1
    return outcomes


def measure(scratch: Path) -> tuple[dict[str, Use], int]:
    time.sleep(2.5)  # orphans are ended once a second
    gc.collect()
    found = layers.census()
    groups = {
        "caller": [psutil.Process()],
        "actor": found.pop(layers.ACTOR, []),
        "worker": found.pop(layers.WORKER),
    }
    groups["below it"] = groups["worker"][0].children(recursive=True)  # zombies too
    uses = {
        name: Use(
            sum(each.memory_info().rss for each in group) / 2**20,
            sum(each.num_fds() for each in group),
            len(group),
        )
        for name, group in groups.items()
        if group
    }
    return uses, sum(1 for _ in scratch.rglob("*"))


def serve(requests: int) -> list[str]:
    """Sends the server requests, each on its own connection. Returns what went wrong."""
    system.adopt_orphans()
    settled, samples = requests // 1000 * 200, []
    with tempfile.TemporaryDirectory() as folder:
        round = ServerRound(Path(folder), seed=0, mounts=False)
        round.prepare()
        for start, stop in ((0, settled), (settled, requests)):
            ended = round.order("requests", start, stop, f"{folder}/other-cache", seconds=requests)
            time.sleep(1)  # for the abandoned builds to end
            family = running.servers()[0].family()[:2]
            samples.append([(each.pid, each.memory_info().rss / 2**20, each.num_fds()) for each in family])
            shown = (f"{mib:.1f} MiB and {descriptors} descriptors" for _, mib, descriptors in samples[-1])
            print(f"after {stop:,} requests: server {next(shown)}, worker {next(shown)}; {ended}", flush=True)
        round.conclude()
    return round.tally.violations + [
        f"the {name} grew, or was replaced"
        for name, then, now in zip(("server", "worker"), *samples, strict=True)
        if then[0] != now[0] or now[1] - then[1] > MAX_GROWTH_MIB or now[2] > then[2]
    ]


def main(
    jobs: Annotated[int, typer.Option(min=STAGES * 20)] = 5000,
    ray: Annotated[bool, typer.Option(help="Use a loopback Ray cluster of one node.")] = False,
    server: Annotated[int | None, typer.Option(min=1000, help="Send the server so many requests.")] = None,
) -> None:
    """Exits with 1 if the caller, the server or the worker grew, or a job ended otherwise than planned."""
    if server:
        print("\n".join(faults := serve(server)) or "nothing grew")
        raise typer.Exit(int(bool(faults)))
    outcomes: Counter[str] = Counter()
    samples = []
    started = time.monotonic()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch := folder / "scratch").mkdir()
        os.environ["TMPDIR"] = tempfile.tempdir = str(scratch)
        address = None
        if ray:
            cluster = stack.enter_context(loopback.cluster())
            cluster.add(cores=len(os.sched_getaffinity(0)))
            address = cluster.address
        pool = stack.enter_context(tlpool.Pool("H100", folder / "cache", address))
        pool.warm(tlpool.Job(f"{KERNELS}:ask", (0,))).raise_for_failures()
        print("After each stage: resident MiB / descriptors / processes")
        for stage in range(STAGES):
            outcomes += run_stage(pool, range(stage * jobs // STAGES, (stage + 1) * jobs // STAGES))
            uses, files = measure(scratch)
            samples.append((uses, files))
            cells = (f"{name} {mib:.1f}/{fds}/{count}" for name, (mib, fds, count) in uses.items())
            print(f"{outcomes.total():6} jobs", *cells, f"{files} scratch files", sep="   ", flush=True)
    print(dict(outcomes), f"in {time.monotonic() - started:.0f} s")

    (then, files_then), (now, files_now) = samples[SETTLED - 1], samples[-1]
    faults = [outcome for outcome in outcomes if "should" in outcome]
    faults += ["the scratch folder grew"] * (files_now > files_then)
    for name in now:
        mib, descriptors, processes = (new - old for new, old in zip(now[name], then[name], strict=True))
        if mib > MAX_GROWTH_MIB or descriptors > 0 or processes > 0:
            faults.append(f"{name}: {mib:+.1f} MiB, {descriptors:+} descriptors, {processes:+} processes")
    print("\n".join(faults) or "nothing grew")
    raise typer.Exit(int(bool(faults)))


if __name__ == "__main__":
    typer.run(main)
