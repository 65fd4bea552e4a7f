"""A guided search beside TileLang's tuner, on a real GPU: `python -m bench.search.live [SPACE]`.

Cold cache, whole process, outputs checked on both sides. TileLang's tuner has every core, measures while it
compiles and stops early on slow configs, which is its fastest mode in `bench.tuning`. It takes over ten
minutes, so `--lead` can stop it: its best so far is then compared, and the lead is a lower bound.
"""

import argparse
import ast
import contextlib
import functools
import os
import pkgutil
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from bench.search import replay
from bench.search.spaces import SPACES, Space, gemm_inputs
from bench.tuning import environment, in_turns
from tlpool.sources.space import text

_TIMED = re.compile(r"Tuned Latency (\S+) with config (\{.*\}) at index")


def _supplier(space: Space):
    return space.tokens[-1] and functools.partial(gemm_inputs, space.tokens[-1])


def _tlpool(space: Space, seed: str) -> dict:
    import tlpool

    job, configs = tlpool.Job(space.kernel, kwargs=space.arguments), space.configs()
    options = {"inputs": _supplier(space), "trials": int(len(configs) * replay.SHARE), "seed": int(seed)}
    with tlpool.Pool() as pool:
        tuned = pool.tune(job, configs, reference=space.reference, **options)
    assert tuned.ok, tuned.error
    return dict(tuned.config)


def _in_this_process(space: Space) -> tuple:
    """The kernel, its reference and its supplier."""
    import torch

    def supply(params):
        with torch.device("cuda"):
            return _supplier(space)(params)

    names = (name.rpartition(":")[2] for name in (space.kernel, space.reference))
    kernel, reference = (pkgutil.resolve_name(f"bench.search.kernels:{name}") for name in names)
    return kernel, reference, supply if _supplier(space) else None


def _tilelang(space: Space) -> dict:
    import tilelang
    from tilelang.autotuner import AutoTuner

    AutoTuner.run = functools.partialmethod(AutoTuner.run, use_pipeline=True)  # the decorator cannot say so
    kernel, reference, supply = _in_this_process(space)
    configs = random.Random(0).sample(space.configs(), len(space.configs()))  # a part is then a fair sample
    options = {"ref_prog": reference, "supply_prog": supply, "cache_input_tensors": True, "early_stop": True}
    return tilelang.autotune(configs=configs, **options)(kernel)(**space.arguments).config


def _retime(space: Space, winners: str) -> list[float]:
    import tilelang

    kernel, _, supply = _in_this_process(space)
    kernels = []
    for config in ast.literal_eval(winners):
        passes = {**(kernel.pass_configs or {}), **config.pop("pass_configs", {})}
        program = kernel.get_tir(**space.arguments, **config)
        kernels.append(tilelang.compile(program, out_idx=[-1], pass_configs=passes))
    return in_turns(kernels, supply(kernels[0].params) if supply else kernels[0].get_profiler()._get_inputs())


CONTENDERS = {"tlpool": _tlpool, "tilelang": _tilelang, "retime": _retime}


def _process(cache: Path, space: str, *contender: str, timeout: float | None = None) -> tuple:
    """Its outcome, or None if it was stopped; its seconds; and what it printed."""
    cache.mkdir(exist_ok=True)
    command = [sys.executable, "-u", "-m", "bench.search.live", space, "--contender", *contender]
    began = time.monotonic()
    with (cache / "out").open("w") as out, (cache / "err").open("w") as err:
        pipes = {"stdout": out, "stderr": err, "start_new_session": True}
        process = subprocess.Popen(command, cwd=cache, env=environment(cache), **pipes)
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(timeout)
    finally:
        if is_stopped := process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    seconds, printed = time.monotonic() - began, (cache / "out").read_text()
    if process.returncode and not is_stopped:
        raise RuntimeError(f"{contender[0]} failed:\n{(cache / 'err').read_text()[-3000:]}")
    return None if is_stopped else ast.literal_eval(printed.splitlines()[-1]), seconds, printed


def compare(folder: Path, name: str, seed: int, most_lead: float | None) -> None:
    configs = SPACES[name].configs()
    print(f"{name}: {len(configs):,} configs, {len(os.sched_getaffinity(0))} cores")
    ours, seconds, _ = _process(folder / "tlpool", name, "tlpool", str(seed))
    print(f"  tlpool    {seconds:6.1f} s: {ours}")
    others = {}
    if most_lead != 0:
        timeout = most_lead and most_lead * seconds
        theirs, taken, printed = _process(folder / "tilelang", name, "tilelang", timeout=timeout)
        timed = sorted((float(ms), config) for ms, config in _TIMED.findall(printed))
        lead = f"{'' if theirs else 'stopped, so over '}{taken / seconds:.1f}x"
        if theirs := theirs or (timed and ast.literal_eval(timed[0][1])):
            others["TileLang's"] = theirs
        print(f"  TileLang  {taken:6.1f} s ({lead}), {len(timed):,} configs timed: {theirs}")
    if (replay.TABLES / f"{name}.json").exists():
        truth = replay.surfaces(name)[-1].truth
        others["the table's best"] = min(configs, key=lambda config: truth.get(text(config), float("inf")))
    (mine, *again), _, _ = _process(folder / "tlpool", name, "retime", repr([ours, *others.values()]))
    for label, ms in zip(others, again, strict=True):
        print(f"  timed again: our winner {mine:.4f} ms, {label} {ms:.4f} ms, {mine / ms - 1:+.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("space", nargs="?", choices=SPACES, default="gemm")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lead", type=float, help="stop the peer at this multiple of the search's time")
    parser.add_argument("--contender", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if options.contender:
        name, *rest = options.contender
        print(f"\n{CONTENDERS[name](SPACES[options.space], *rest)!r}")
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), options.space, options.seed, options.lead)


if __name__ == "__main__":
    main()
