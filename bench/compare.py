"""tlpool beside `tilelang.par_compile`: cold cache, whole process, same cores."""

import functools
import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import measure
from tests.support import machine_code
from tlpool.adapter import toolchain

OURS = ("tlpool", "server")  # with no server, and with one that is up
PEERS = ("threads", "processes", "nvrtc")


def sweep(folder: Path, workload: str, count: int, runs: int, peers: list[str], reruns: bool = True) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"\n{count} kernels ({workload}), TileLang {toolchain.version_of('tilelang')}, {cores} cores")
    caches = {
        name: [folder / f"{workload}{count}-{name}-{turn}" for turn in range(runs)]
        for name in (*OURS, *peers)
    }
    timed = _table(workload, count, caches)
    for name in OURS:
        details = timed[name][0].details
        phases = ", ".join(f"{phase} {spent:.1f}" for phase, spent in details["phases"].items())
        print(f"  core seconds, {name}: {phases}; {details['runs']} nvcc runs")
    if stock := next((name for name in peers if name != "nvrtc"), None):
        for name in OURS:
            _compare(name, caches[name][0], caches[stock][0])
    if reruns:
        print("  Again, with everything cached")
        _table(workload, count, caches)


def _table(workload: str, count: int, caches: dict[str, list[Path]]) -> dict[str, list[measure.Run]]:
    """The contenders take turns, so that a change in the machine's speed meets them all."""
    timed = {name: [] for name in caches}
    for turn in zip(*caches.values(), strict=True):
        for name, cache in zip(caches, turn, strict=True):
            run = measure.run_on_a_server if name == "server" else functools.partial(measure.run, name)
            timed[name].append(run(workload, count, cache))
    seconds = {name: statistics.median(run.seconds for run in results) for name, results in timed.items()}
    best = min((seconds[name] for name in seconds if name in ("threads", "processes")), default=None)
    for name, results in timed.items():
        ratio = f"{best / seconds[name]:5.2f}x" if best else ""
        each = ", ".join(f"{run.seconds:.1f}" for run in results)
        peak = max(run.peak_gb for run in results)
        print(f"  {name:10} {seconds[name]:7.1f} s  {ratio}  {peak:5.2f} GB  ({each})")
    return timed


def _compare(label: str, ours: Path, stock: Path) -> None:
    compared, different = machine_code.differences(ours, stock)
    print(
        f"  {label}: the machine code of {compared - len(different)} of {compared} distinct sources equals "
        f"stock's, which built {len(machine_code.by_source(stock))}"
    )
    for entry in different:
        print(f"    differs: {entry}")


def code(folder: Path, count: int, gpus: list[str]) -> None:
    """Nothing is timed, so all runs share the machine."""
    print("\nMachine code for other cards")
    runs = [(gpu, workload, size) for gpu in gpus for workload, size in (("mix", count), ("real", 44))]
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as threads:
        started = [
            threads.submit(
                measure.run,
                name,
                workload,
                size,
                folder / f"code-{gpu}-{workload}-{name}",
                settings={"BENCH_GPU": gpu, "CUDA_VISIBLE_DEVICES": ""},
            )
            for gpu, workload, size in runs
            for name in ("threads", "tlpool")
        ]
    for each in started:
        each.result()
    for gpu, workload, _ in runs:
        _compare(
            f"{gpu}, {workload}",
            *(folder / f"code-{gpu}-{workload}-{name}" for name in ("tlpool", "threads")),
        )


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
