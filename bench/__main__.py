"""`python -m bench [PART...]`. Run it on an idle machine; `taskset` chooses the cores."""

import argparse
import compileall
import sys
import tempfile
from pathlib import Path

from bench import cache, compare, measure, recording, remote, servers, tuning

PARTS = (
    "mix",
    "real",
    "tileops",
    "code",
    "small",
    "scale",
    "ray",
    "simulate",
    "gathering",
    "tuning",
    "recording",
    "cache",
)
PARTS += ("remote",)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all. Also servers"
)
parser.add_argument("--count", type=int, default=192, help="kernels in the mix")
parser.add_argument("--runs", type=int, default=1)
parser.add_argument("--peers", default=",".join(compare.PEERS), help="default: %(default)s")
parser.add_argument("--cold-only", action="store_true", help="leave out the runs with everything cached")
parser.add_argument("--gpus", default="A100,B200", help="for code; default: %(default)s")
parser.add_argument("--keep", type=Path, help="keep the caches in this new folder")
parser.add_argument("--envs", type=Path, help="for servers: the folder of the vllm and sglang environments")
options = parser.parse_args()
if unknown := set(options.parts) - {*PARTS, "servers"}:
    parser.error(f"no such part: {', '.join(unknown)}")
if "servers" in options.parts and not options.envs:
    parser.error("servers needs --envs")
peers = [name for name in options.peers.split(",") if name]
nvcc_peers = [name for name in peers if name != "nvrtc"]
sys.stdout.reconfigure(line_buffering=True)
compileall.compile_dir(measure.ROOT / "tlpool", quiet=1)  # as pip has done for the peers

with tempfile.TemporaryDirectory() as scratch:
    folder = (options.keep or Path(scratch, "caches")).absolute()
    folder.mkdir(exist_ok=options.parts == ["remote"])  # which reuses its kernels
    for part in options.parts or PARTS:
        if part == "mix":
            compare.sweep(folder, "mix", options.count, options.runs, peers, not options.cold_only)
        elif part == "real":
            compare.sweep(folder, "real", 44, options.runs, nvcc_peers, not options.cold_only)
        elif part == "tileops":
            compare.sweep(folder, "real_tileops", 22, options.runs, nvcc_peers, not options.cold_only)
        elif part == "code":
            compare.code(folder, options.count, options.gpus.split(","))
        elif part == "small":
            compare.one_kernel(folder)
            compare.sweep(folder, "mix", 8, options.runs, nvcc_peers)
        elif part == "scale":
            compare.scale(folder, options.count)
        elif part == "tuning":
            tuning.tuning(folder, list(tuning.SWEEPS), list(tuning.MODES))
        elif part == "recording":
            recording.recording(folder)
        elif part == "cache":
            cache.cache(folder, options.runs)
        elif part == "remote":
            remote.remote(folder, options.runs)
        elif part == "servers":
            servers.servers(folder, options.envs)
        else:
            from bench import cluster

            getattr(cluster, part)(folder, options.count, options.runs)
