"""`tlpool tune` beside TileLang's tuner, on a real GPU: cold cache, whole process, one run.

`python -m bench.tuning [SWEEP...] [--modes MODE,...]`
"""

import argparse
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]

# Kernel, reference, arguments and grid.
SWEEPS = {
    "gemm": (
        "configs.kernels:gemm",
        "configs.kernels:matmul",
        {"M": 4096, "N": 4096, "K": 4096},
        {"bm": [64, 128, 256], "bn": [128, 256], "bk": [32, 64], "stages": [2, 3, 4], "threads": [128, 256]},
    ),
    "attention": (
        "configs.kernels:attention",
        "configs.kernels:attention_reference",
        {"batch": 4, "heads": 16, "length": 4096, "dim": 128},
        {"bm": [64, 128, 256], "bn": [32, 64, 128], "stages": [1, 2, 3], "threads": [128, 256]},
    ),
}
# All of them measure while compiling and stop early on slow configs. They differ in configs per nvcc run.
MODES = ("pipelined", "pairs", "grouped")
_PEER: list = []


def tuning(folder: Path, sweeps: list[str], modes: list[str]) -> None:
    from tlpool.core import gpus

    if not gpus.local_card():
        print("\nTuning is left out: it needs an NVIDIA GPU.")
        return
    for sweep in sweeps:
        print(f"\n{sweep}: {len(_configs(sweep))} configs, {len(os.sched_getaffinity(0))} cores")
        ours, seconds = _process(folder / f"{sweep}-tlpool", "tlpool", sweep)
        print(f"  {'tlpool':10} {seconds:6.1f} s         {ours}")
        winners = [ours["config"]]
        for mode in modes:
            theirs, taken = _process(folder / f"{sweep}-{mode}", mode, sweep)
            print(f"  {mode:10} {taken:6.1f} s  {taken / seconds:5.2f}x {theirs}")
            winners.append(theirs["config"])
        again, _ = _process(folder / f"{sweep}-tlpool", "retime", sweep, json.dumps(winners))
        for mode, latency in zip(modes, again[1:], strict=True):
            gap = again[0] / latency - 1
            print(f"  timed again: our winner {again[0]:.4f} ms, {mode}'s {latency:.4f} ms, {gap:+.1%}")


def environment(cache: Path) -> dict:
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "TILELANG_CACHE_DIR": str(cache), "PYTHONPATH": path}
    env["TILELANG_AUTO_TUNING_CPU_UTILITIES"] = "1"  # by default it leaves a tenth of the cores idle
    return env


def _process(cache: Path, *arguments: str) -> tuple:
    cache.mkdir(exist_ok=True)
    start = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "bench.tuning", "--contender", *arguments],
        cwd=cache,  # TileLang's tuner writes a log there
        env=environment(cache),
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise RuntimeError(f"{arguments[0]} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1]), time.monotonic() - start


def _configs(sweep: str) -> list[dict]:
    grid = SWEEPS[sweep][3]
    return [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]


def _tlpool(sweep: str) -> dict:
    from collections import Counter

    import tlpool

    kernel, reference, arguments, _ = SWEEPS[sweep]
    with tlpool.Pool() as pool:
        tuned = pool.tune(tlpool.Job(kernel, kwargs=arguments), _configs(sweep), reference=reference)
    return {
        "config": tuned.config,
        "ms": round(tuned.latency_ms, 4),
        "trials": Counter(trial.status for trial in tuned.trials),
        "core seconds": {phase: round(seconds, 1) for phase, seconds in tuned.seconds.items()},
    }


def _tilelang(mode: str, sweep: str) -> dict:
    import pkgutil

    from tilelang.autotuner import AutoTuner

    kernel, reference = map(pkgutil.resolve_name, SWEEPS[sweep][:2])
    arguments, configs = SWEEPS[sweep][2], _configs(sweep)

    def program(bm=None, bn=None, bk=None, stages=None, threads=None):
        given = {name: value for name, value in locals().items() if value is not None}
        return _PEER[0].get_tir(**_PEER[1], **given)

    _PEER[:] = kernel, arguments  # TileLang refuses a closure over them
    one_run_a_core = math.ceil(len(configs) / len(os.sched_getaffinity(0)))
    result = (
        AutoTuner.from_kernel(program, configs)
        .set_compile_args(out_idx=kernel.out_idx, pass_configs=kernel.pass_configs)
        .set_profile_args(ref_prog=reference, cache_input_tensors=True)
        .run(
            use_pipeline=True,
            early_stop=True,
            enable_grouped_compile=mode != "pipelined",
            group_compile_size=2 if mode == "pairs" else one_run_a_core,
        )
    )
    return {"config": result.config, "ms": round(result.latency, 4)}


def _retime(sweep: str, winners: str) -> list[float]:
    """Every kernel is in tlpool's cache."""
    import pkgutil

    kernel = pkgutil.resolve_name(SWEEPS[sweep][0])
    kernels = [kernel(**SWEEPS[sweep][2], **config) for config in json.loads(winners)]
    return in_turns(kernels, kernels[0].get_profiler()._get_inputs())


def in_turns(kernels: list, inputs: list) -> list[float]:
    """Milliseconds by TileLang's timer."""
    from tilelang.profiler import do_bench

    samples = [[] for _ in kernels]
    for turn in range(10):
        for index in list(range(len(kernels)))[:: -1 if turn % 2 else 1]:
            samples[index].append(do_bench(lambda at=index: kernels[at](*inputs), warmup=10, rep=50))
    return [statistics.median(each) for each in samples]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", metavar="SWEEP", help=f"{', '.join(SWEEPS)}; default: all")
    parser.add_argument("--modes", default=",".join(MODES), help="of TileLang's tuner; default: %(default)s")
    parser.add_argument("--contender", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        name, *rest = options.contender
        outcome = (
            _tlpool(*rest)
            if name == "tlpool"
            else _retime(*rest)
            if name == "retime"
            else _tilelang(name, *rest)
        )
        print("\n" + json.dumps(outcome))
        return
    modes = [mode for mode in options.modes.split(",") if mode]
    if unknown := set(options.sweeps) - set(SWEEPS) | set(modes) - set(MODES):
        parser.error(f"no such sweep or mode: {', '.join(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        tuning(Path(folder), options.sweeps or list(SWEEPS), modes)


if __name__ == "__main__":
    main()
