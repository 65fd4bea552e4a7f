"""A second machine pulls 1,000 kernels from a real S3 server on loopback. `python -m bench remote`.

The kernels are the mix's, built for real, which takes about 10 core-minutes; `--keep` saves them for the
next run. The second machine has an empty cache, few variables, and its own environment with a copy of tlpool
and no TileLang. Stock TileLang, from another folder, must then hit every kernel.
"""

import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from pathlib import Path

import tlpool
from bench import mix
from bench.measure import ROOT
from tests.support import commands, copies, s3, stock
from tlpool.cache import notes
from tlpool.cache.store import Cache
from tlpool.core import gpus, recording

KERNELS = 1000
DELAY = 0.03
_ABSENT = ("tilelang", "torch", "ray", "tlpool", "_tlpool", "_editable", "__editable", "nvidia")


def remote(folder: Path, runs: int, kernels: int = KERNELS) -> None:
    if not s3.WEED.exists():
        print(f"remote {s3.MISSING}")
        return
    built = folder / "remote-built"
    source = _build(built, kernels)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        pulled = _time_transfers(built, source, Path(scratch), runs, kernels)
        elsewhere = copies.make(Path(scratch, "other-tilelang"), commands.NEWEST)
        code = f"""
            import kernels
            assert tilelang.__file__.startswith({str(elsewhere)!r})
            for name, keywords in {mix.rows(kernels)}:
                getattr(kernels, name)(**keywords)
        """
        stock.assert_hits(pulled, code, env={"PYTHONPATH": f"{elsewhere}:{mix.FILE.parent}"}, cwd=scratch)
        print(f"stock TileLang hit all {kernels:,} kernels")


def _build(cache: Path, count: int) -> Path:
    """Returns a recording of them."""
    if not (source := cache / f"mix-{count}.tlrec").exists():
        jobs = [tlpool.Job(f"{mix.FILE}:{name}", kwargs=keywords) for name, keywords in mix.rows(count)]
        with tlpool.Pool("H100", cache, remote="") as pool:
            (report := pool.warm(jobs)).raise_for_failures()
        writer = recording.RecordingWriter(partial := source.with_suffix(".part"))
        for result in report.results:
            request = notes.read(Cache([cache]), result.artifacts[0].key).request
            writer.add(recording.RecordedKernel(request, gpus.resolve("H100")))
        partial.rename(source)
    return source


def _time_transfers(built: Path, source: Path, scratch: Path, runs: int, count: int) -> Path:
    """Returns a cache that was pulled."""
    with s3.server() as server, s3.Proxy(server.port, DELAY) as slow:
        shared = {"TLPOOL_REMOTE": server.url(), "TLPOOL_REMOTE_KEY": "for the benchmark"}
        env = s3.without_credentials(os.environ) | server.variables() | shared
        seconds, printed = _timed([sys.executable, "push", source, "--cache-dir", built], env, ROOT)
        print(f"push: {seconds:.2f} s. {printed}")
        stored = sum(each["size"] for each in server.store(shared["TLPOOL_REMOTE"]).list().collect())
        plain = sum(file.stat().st_size for file in built.glob("*/*/kernels/*/*"))
        print(f"on average an entry has {plain // count:,} bytes, and its object {stored // count:,}")
        routes = {"loopback": server.port, f"{DELAY * 1e3:.0f} ms added": slow.port}
        readers = {route: server.variables("reader", port) | shared for route, port in routes.items()}
        return _time_pulls(readers, source, scratch, runs, count)


def _time_pulls(
    readers: dict[str, dict[str, str]], source: Path, scratch: Path, runs: int, count: int
) -> Path:
    python = _second_environment(scratch / "environment")
    for route, variables in readers.items():
        env = {"PATH": os.defpath, "HOME": str(scratch), **variables}
        for what, sources in (("every entry", []), ("a recording", [source])):
            times = []
            for _ in range(runs):
                cache = Path(tempfile.mkdtemp(dir=scratch))
                os.sync()  # or the disk is still busy with the last one
                seconds, printed = _timed([python, "pull", *sources, "--cache-dir", cache], env, scratch)
                if f"Added {count:,} kernels" not in printed:
                    raise RuntimeError(printed)
                times.append(seconds)
            median, slowest = statistics.median(times), max(times)
            print(f"pull {what}, {route}: median {median:.2f} s, slowest {slowest:.2f} s")
    return cache


def _second_environment(folder: Path) -> Path:
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(_ABSENT) and package.suffix != ".pth":
            (packages / package.name).symlink_to(package)
    shutil.copytree(ROOT / "tlpool", packages / "tlpool")
    return folder / "bin" / "python"


def _timed(words: list[object], env: dict[str, str], cwd: Path) -> tuple[float, str]:
    python, *rest = map(str, words)
    start = time.monotonic()
    done = subprocess.run(
        [python, "-m", "tlpool", "cache", *rest], cwd=cwd, env=env, capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{words} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return time.monotonic() - start, done.stdout.strip()
