"""`tlpool run` beside the same command run plainly: `python -m bench.running [PART...]`.

Each run is a whole process with an empty cache. With no GPU, kernels are built for sm_90a and not launched.
"""

import argparse
import compileall
import contextlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench import mix, tuning
from tlpool.adapter import toolchain
from tlpool.core import gpus
from tlpool.process import system
from tlpool.server import counts, running

ROOT = Path(__file__).parents[1]
PARTS = ("edit", "ranks", "autotune")
RANKS, KERNELS = 8, 12

# What each program has after the sample kernels. None of them knows of tlpool.
EDIT = """
import time
began = time.monotonic()
kernel = gemm(4096, 4096, 4096)
waited = time.monotonic() - began
if torch.cuda.is_available():
    a = torch.ones(4096, 4096, dtype=torch.float16, device="cuda")
    assert kernel(a, a)[0, 0].item() > 4096
print(waited)
"""
RANK = """
import os
imported = sum(os.times()[:4])
for name, keywords in {rows}:
    globals()[name](**keywords)
print(imported)
"""
AUTOTUNE = """
import json
reference = matmul if torch.cuda.is_available() else None  # it takes minutes on a CPU
tuned = tilelang.autotune(configs={configs}, ref_prog=reference)(gemm)
try:
    print(json.dumps(tuned(4096, 4096, 4096).config))
except RuntimeError:
    assert not torch.cuda.is_available()  # then no config can be timed
    print("null")
"""
RETIME = """
import json, statistics
kernels = [gemm(4096, 4096, 4096, **config) for config in {configs}]
rounds = [[each.get_profiler().do_bench() for each in kernels] for _ in range(5)]
print(json.dumps([statistics.median(times) for times in zip(*rounds)]))
"""


@dataclass(frozen=True)
class Timed:
    seconds: float
    printed: list  # the last line of each process
    cache: Path


def command(folder: Path, ending: str, served: bool, edit: int = 0, copies: int = 1, cache=None) -> Timed:
    """An `edit` changes the GEMM's device source, so that no binary from an earlier run can serve."""
    home = Path(tempfile.mkdtemp(dir=folder))
    text, line = mix.FILE.read_text(), "T.clear(total)"
    assert line in text
    (home / "program.py").write_text(
        text.replace(line, f"T.fill(total, {4 * edit})" if edit else line) + ending
    )
    script = f'for n in $(seq {copies}); do "$0" program.py > $n.out || echo failed > $n.out & done; wait'
    words = ["sh", "-c", script, sys.executable] if copies > 1 else [sys.executable, "program.py"]
    env = {**os.environ, "TILELANG_CACHE_DIR": str(cache := cache or home / "cache")}
    began = time.monotonic()
    done = subprocess.run(
        [sys.executable, "-m", "tlpool", "run", "--"] * served + words,
        cwd=home,
        env=env,
        capture_output=True,
        text=True,
    )
    seconds = time.monotonic() - began
    outputs = [file.read_text() for file in home.glob("*.out")] or [done.stdout]
    if done.returncode or "failed\n" in outputs:
        raise RuntimeError(f"The program failed:\n{done.stdout[-1000:]}{done.stderr[-3000:]}")
    return Timed(seconds, [json.loads(output.splitlines()[-1]) for output in outputs], cache)


def stop_server() -> None:
    for server in running.servers():
        server.stop()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()  # this process adopts the server, so that its CPU time counts


@contextlib.contextmanager
def cpu_seconds() -> Iterator[list[float]]:
    def so_far() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    before, used = so_far(), []
    yield used
    stop_server()
    used.append(so_far() - before)


def edit(folder: Path, runs: int) -> None:
    rows = {"plain": [], "no server up": [], "server up": []}
    for run in range(runs):
        rows["plain"].append(command(folder, EDIT, False, 2 * run + 1))
        rows["no server up"].append(command(folder, EDIT, True, 2 * run + 1))
        rows["server up"].append(command(folder, EDIT, True, 2 * run + 2))
        stop_server()
    print(f"\nEdit a GEMM and rerun, the median of {runs}; {counts.read(zero=True)}")
    waits = {name: statistics.median(each.printed[0] for each in row) for name, row in rows.items()}
    wholes = {name: statistics.median(each.seconds for each in row) for name, row in rows.items()}
    for name in rows:
        print(
            f"  {name:13} waits {waits[name]:5.2f} s ({waits['plain'] / waits[name]:.2f}x), "
            f"whole command {wholes[name]:5.2f} s ({wholes[name] / wholes['plain'] - 1:+.0%})"
        )


def ranks(folder: Path) -> None:
    print(f"\n{RANKS} processes ask for the same {KERNELS} kernels, with no server up")
    ending, used = RANK.format(rows=mix.rows(KERNELS)), []
    for served in (True, False):
        with cpu_seconds() as cpu:
            timed = command(folder, ending, served, copies=RANKS)
        used.append((cpu[0], cpu[0] - sum(timed.printed)))
        print(
            f"  {'tlpool run' if served else 'plain':13} {timed.seconds:6.1f} s, {used[-1][0]:6.1f} CPU s, "
            f"{used[-1][1]:6.1f} without the programs' imports" + f"; {counts.read(zero=True)}" * served
        )
    whole, rest = (plain / ours for ours, plain in zip(*used, strict=True))
    print(f"  {whole:.1f}x less CPU time, {rest:.1f}x without the programs' imports")


def autotune(folder: Path, most: int | None) -> None:
    configs = tuning._configs("gemm")[:most]
    ending = AUTOTUNE.format(configs=configs)
    print(f"\n@tilelang.autotune with {len(configs)} configs")
    rows = {}
    for name in ("no server up", "server up", "plain"):
        # Another shape would have another winner, so the second run gets a server that built other kernels.
        if name == "server up":
            command(folder, EDIT, True, edit=1)
            counts.read(zero=True)
        rows[name] = command(folder, ending, name != "plain")
        found = f"; {counts.read(zero=True)}" * (name != "plain")
        print(f"  {name:13} {rows[name].seconds:6.1f} s, winner {rows[name].printed[0]}{found}")
        stop_server()
    plain = rows.pop("plain")
    gaps = [""] * len(rows)
    if plain.printed[0]:
        winners = [each.printed[0] for each in (plain, *rows.values())]
        first, *others = command(folder, RETIME.format(configs=winners), False, cache=plain.cache).printed[0]
        gaps = [
            f"; its winner takes {each:.4f} ms against {first:.4f} ({each / first - 1:+.1%})"
            for each in others
        ]
    for (name, timed), gap in zip(rows.items(), gaps, strict=True):
        print(f"  {name:13} {plain.seconds / timed.seconds:.2f}x sooner{gap}")


def main(parts: list[str], runs: int = 1, most_configs: int | None = None) -> None:
    card = gpus.local_card()
    cores = len(os.sched_getaffinity(0))
    print(f"TileLang {toolchain.version_of('tilelang')}, {cores} cores, {card or 'no GPU'}")
    compileall.compile_dir(ROOT / "tlpool", quiet=1)  # as pip has done for TileLang
    system.adopt_orphans()

    with tempfile.TemporaryDirectory() as scratch:
        path = [os.path.abspath(part) for part in os.environ.get("PYTHONPATH", "").split(os.pathsep) if part]
        os.environ.update(
            TLPOOL_SERVER_DIR=f"{scratch}/server", PYTHONPATH=os.pathsep.join([*path, str(ROOT)])
        )
        if not card:
            os.environ["TILELANG_DEFAULT_TARGET"] = json.dumps({"kind": "cuda", "arch": "sm_90a"})
        try:
            if "edit" in parts:
                edit(Path(scratch), runs)
            if "autotune" in parts:
                autotune(Path(scratch), most_configs)
            if "ranks" in parts:
                ranks(Path(scratch))
        finally:
            stop_server()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--runs", type=int, default=1, help="of the edit")
    parser.add_argument("--configs", type=int, help="tune only the first so many, for a quick look")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS}:
        parser.error(f"no such part: {', '.join(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    main(options.parts or list(PARTS), options.runs, options.configs)
