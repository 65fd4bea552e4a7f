"""`python -m bench.rehearsal FOLDER [STEP...]`: a rehearsal beside the real run of unmodified programs.

FOLDER holds the unpacked source distributions of TileLang and TileKernels. Each step leaves its result
in --results, so a machine with no GPU can do `find` and one with an H100 can do the rest. Use the same
FOLDER on both, since some kernels hold the path of their source.
"""

import argparse
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

from bench.measure import ROOT
from tests.support import machine_code
from tlpool.core import recording

STEPS = ("find", "cold", "rehearse", "warm", "plugin", "report")
_LIBRARIES = "*/*/kernels/*/executable.so"
_SCRIPTS = (
    "quickstart.py",
    "gemm/example_gemm_persistent.py",
    "flash_attention/example_mha_bwd_bshd.py",
    "norm/rms_norm.py",
    "online_softmax/online_softmax.py",
    "topk/example_topk.py",
)


@dataclass(frozen=True)
class Suite:
    folder: str
    arguments: tuple[str, ...]  # of pytest; with none, the scripts are run


SUITES = {
    # The first needs another maker's device, and the second a package that TileLang does not.
    "examples": Suite("tilelang-*/examples", ("--ignore=ascend", "--ignore=linear_attention")),
    # Its own plugin has flags of the same names as pytest-benchmark's.
    "tile_kernels": Suite("tile_kernels-*", ("-p", "no:benchmark", "tests/mhc")),
    "scripts": Suite("tilelang-*/examples", ()),
    "large": Suite(str(ROOT / "bench" / "programs"), ("large_tensors.py",)),
}


class Runner:
    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self.name, self.suite, self.options = name, SUITES[name], options
        self.results: Path = options.results.absolute()

    def command(self, *more: str) -> list[str]:
        if self.suite.arguments:
            return [sys.executable, "-m", "pytest", "-q", "--tb=short", *self.suite.arguments, *more]
        return ["sh", "-ec", "; ".join(shlex.join([sys.executable, script]) for script in _SCRIPTS)]

    def on_the_gpu(self, step: str, cache: str, *more: str) -> None:
        verdicts = self.results / f"{self.name}.{step}.xml"
        spread = ["-n", str(self.options.processes)] if self.options.processes > 1 else []
        command = self.command(*spread, "-p", "no:cacheprovider", f"--junitxml={verdicts}", *more)
        measured = self.run(step, cache, command)
        cases = list(ElementTree.parse(verdicts).iter("testcase")) if verdicts.exists() else []
        measured["test_seconds"] = sum(float(case.get("time", 0)) for case in cases)
        measured["verdicts"] = {
            f"{case.get('classname')}::{case.get('name')}": next((each.tag for each in case), "passed")
            for case in cases
        }
        verdicts.unlink(missing_ok=True)
        self.save(step, measured)

    def with_the_plugin(self) -> None:
        """The time includes the server's start."""
        is_installed = importlib.metadata.entry_points(group="pytest11", name="tlpool")
        load = [] if is_installed else ["-p", "tlpool.intercept.testing.plugin"]
        with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TLPOOL_SERVER_DIR=folder):
            self.on_the_gpu("plugin", "plugin", *load, "--tlpool")
            subprocess.run([sys.executable, "-m", "tlpool", "server", "stop"], cwd=ROOT, check=True)

    def rehearse(self) -> None:
        report = self.results / f"{self.name}.report.json"
        warm = [sys.executable, "-m", "tlpool", "warm", "-g", "H100", f"--report={report}", "--"]
        measured = self.run("rehearse", "rehearsed", [*warm, *self.command()])
        measured |= {name: json.loads(report.read_text())[name] for name in ("counts", "rehearsals")}
        report.unlink()
        self.save("rehearse", measured)

    def find(self) -> None:
        """The rehearsal's kernels, without their builds."""
        file = self.results / f"{self.name}.tlrec"
        file.unlink(missing_ok=True)
        record = [sys.executable, "-m", "tlpool", "record", "-g", "H100", "-o", str(file), "--"]
        measured = self.run("find", "unused", [*record, *self.command()])
        measured["built"] = {each.request.key: each.request.name for each in recording.read(file)}
        self.save("find", measured)

    def run(self, step: str, cache_name: str, command: list[str]) -> dict:
        cache = self.options.caches / f"{self.name}.{cache_name}"
        if step != "warm":
            shutil.rmtree(cache, ignore_errors=True)
        before = entries(cache)
        folder = Path(self.suite.folder)
        folder = folder if folder.is_absolute() else next(self.options.folder.glob(self.suite.folder))
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        env = {**os.environ, "TILELANG_CACHE_DIR": str(cache), "PYTHONPATH": path}
        with (self.results / f"{self.name}.{step}.log").open("w") as log:
            start = time.monotonic()
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.monotonic() - start
        return {
            "seconds": seconds,
            "status": os.waitstatus_to_exitcode(status),
            "largest_process_gib": usage.ru_maxrss / 2**20,
            "built": {key: name for key, name in entries(cache).items() if key not in before},
        }

    def save(self, step: str, measured: dict) -> None:
        (self.results / f"{self.name}.{step}.json").write_text(json.dumps(measured))
        print(f"{self.name}, {step}: {measured['seconds']:.1f} s, {len(measured['built'])} new kernels")

    def report(self) -> None:
        files = self.results.glob(f"{self.name}.*.json")
        steps = {file.stem.partition(".")[2]: json.loads(file.read_text()) for file in sorted(files)}
        cold = steps.get("cold")
        for step, its in steps.items():
            line = f"{self.name}, {step}: {its['seconds']:.1f} s, {len(its['built'])} new kernels"
            print(f"{line}, status {its['status']}, largest process {its['largest_process_gib']:.2f} GiB")
            if step in ("find", "rehearse") and cold:
                missed = {key: name for key, name in cold["built"].items() if key not in its["built"]}
                total = len(cold["built"])
                print(f"  found {total - len(missed)} of the real run's {total}")
                print("".join(f"  missed {name} {key[:12]}\n" for key, name in missed.items()), end="")
            elif step != "cold" and cold:
                print(f"  {cold['seconds'] / its['seconds']:.1f} times sooner than the cold run")
                print(f"  time in tests: {cold['test_seconds']:.0f} s, then {its['test_seconds']:.0f} s")
                for test, verdict in cold["verdicts"].items():
                    if (now := its["verdicts"].get(test)) != verdict:
                        print(f"  {test}: {verdict}, then {now}")
                if step == "plugin":
                    self.compare_machine_code()
                if step == "warm":
                    print("".join(f"  compiled {n} {key[:12]}\n" for key, n in its["built"].items()), end="")

    def compare_machine_code(self) -> None:
        ours, stock = (
            {
                file.parent.name: file.parent
                for file in (self.options.caches / f"{self.name}.{step}").glob(_LIBRARIES)
            }
            for step in ("plugin", "cold")
        )
        both = ours.keys() & stock.keys()
        different = [
            key for key in both if machine_code.sections(ours[key]) != machine_code.sections(stock[key])
        ]
        print(
            f"  the machine code of {len(both) - len(different)} of {len(both)} kernels equals the cold run's"
        )
        print("".join(f"  differs: {ours[key]}\n" for key in different), end="")


def entries(cache: Path) -> dict[str, str]:
    """Each kernel's name, by its key."""
    names = {}
    for source in cache.glob("**/kernels/*/device_kernel.cu"):
        found = re.search(r"__global__ void (?:__launch_bounds__\(.*?\) )?(\w+)", source.read_text())
        names[source.parent.name] = found[1] if found else "?"
    return names


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{', '.join(STEPS)}; default: all")
    parser.add_argument("--suites", default=",".join(SUITES), help="default: %(default)s")
    parser.add_argument("--processes", type=int, default=1, help="of pytest-xdist, in the real runs")
    parser.add_argument("--results", type=Path, default=Path("rehearsal-results"))
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"no such step: {', '.join(unknown)}")
    options.caches = options.folder.absolute() / "caches"
    options.results.mkdir(exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    for runner in (Runner(name, options) for name in options.suites.split(",")):
        for step in options.steps or STEPS:
            if step == "cold":
                runner.on_the_gpu(step, "cold")
            elif step == "warm":
                runner.on_the_gpu(step, "rehearsed")
            elif step == "plugin" and runner.suite.arguments:
                runner.with_the_plugin()
            elif step != "plugin":
                getattr(runner, step)()


if __name__ == "__main__":
    main()
