"""tlpool beside `tilelang.par_compile`: cold cache, whole process, same cores."""

import os
import statistics
from pathlib import Path

from bench import measure
from tests.support import machine_code

PEERS = ("threads", "processes", "nvrtc")


def sweep(folder: Path, workload: str, count: int, runs: int, peers: list[str]) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"\n{count} kernels ({workload}), {cores} cores, median of {runs}")
    timed = {name: [] for name in ("tlpool", *peers)}
    for turn in range(runs):
        for name, results in timed.items():
            results.append(measure.run(name, workload, count, folder / f"{workload}{count}-{name}-{turn}"))
    seconds = {name: statistics.median(run.seconds for run in results) for name, results in timed.items()}
    for name, results in timed.items():
        peak = max(run.peak_gb for run in results)
        ratio = seconds[name] / seconds["tlpool"]
        each = ", ".join(f"{run.seconds:.1f}" for run in results)
        print(f"  {name:10} {seconds[name]:7.1f} s  {ratio:5.2f}x  {peak:5.2f} GB  ({each})")

    details = timed["tlpool"][0].details
    phases = details["phases"]
    print("  tlpool's core seconds:", ", ".join(f"{phase} {spent:.1f}" for phase, spent in phases.items()))
    floor = (phases["lower"] + phases["nvcc"] + phases.get("ptxas", 0)) / cores
    print(f"  floor {floor:.1f} s; {details['runs']} nvcc runs")

    caches = {name: folder / f"{workload}{count}-{name}-0" for name in timed}
    if stock := next((name for name in peers if name != "nvrtc"), None):
        compared, different = machine_code.differences(caches["tlpool"], caches[stock])
        print(f"  machine code equals stock's for {compared - len(different)} of {compared} distinct sources")
        for entry in different:
            print(f"    differs: {entry}")
        for name in ("tlpool", stock):
            rerun = statistics.median(
                measure.run(name, workload, count, caches[name]).seconds for _ in range(runs)
            )
            print(f"  rerun with everything cached, {name}: {rerun:.1f} s")


def one_kernel(folder: Path) -> None:
    ours, stock = (
        statistics.median(measure.run(name, "one", 1, folder / f"one-{name}").details["each"])
        for name in ("tlpool", "stock")
    )
    print(f"\nOne GEMM when warm, median of 5: tlpool {ours:.2f} s, stock {stock:.2f} s, {ours / stock:.2f}x")


def scale(folder: Path, count: int) -> None:
    print("\nTen times the jobs")
    for jobs in (count, 10 * count):
        run = measure.run("tlpool", "mix", jobs, folder / f"scale{jobs}")
        print(
            f"  {jobs:5} jobs  {run.seconds:6.1f} s  {run.seconds / jobs:.3f} s a job  {run.peak_gb:.2f} GB"
        )
