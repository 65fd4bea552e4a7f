"""What must hold after each run of the caller. Each check yields what is wrong."""

import io
import signal
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from bench.faults import caller, kinds, layers
from bench.faults.run import Run, wait
from tests.support import stock
from tlpool.cache import entries
from tlpool.core import retry

Visible = dict[str, int]  # the kernels' entries, with their inodes

_GRACE_SECONDS = 60  # a warm parent that is importing notices its worker's death only afterwards


def visible(cache: Path) -> Visible:
    return {str(folder): folder.stat().st_ino for folder in cache.glob("*/*/kernels/*")}


def excuse(result: dict, run: Run) -> str | None:
    """The stated reason for which a good job may end badly, if there is one."""
    error = result["error"] or ""
    if kinds.CACHE_FULL in run.faults and "cannot be written: No space left" in error:
        return "the cache's disk was full"
    if result["status"] == "crashed" and "lost each time" in error and len(run.faults) >= retry.ATTEMPTS:
        return "it was struck four times"
    return None


def results(run: Run, before: Visible, after: Visible) -> Iterator[str]:
    counts = Counter(result["job"] for result in run.results)
    for job in range(run.submitted):
        if counts[job] > 1 or not (counts[job] or run.killed):
            yield f"job {job} got {counts[job]} results"
    built = set()
    for result in run.results:
        job, steps = result["job"], caller.work(result["job"])[1]
        well = result["status"] in ("built", "cached") and len(result["artifacts"]) == len(steps)
        if not (well if steps else "meant to fail" in (result["error"] or "")) and not excuse(result, run):
            yield f"job {job} ended as {result['status']}: {result['error']}"
        if result["artifacts"].keys() - after.keys():
            yield f"job {job} is {result['status']}, but its entry is not in the cache"
        built |= {path for path, status in result["artifacts"].items() if status == "built"}
    if kinds.LATE not in run.faults and built & before.keys():
        yield f"{len(built & before.keys())} kernels that were in the cache were built again"
    if not run.faults and built != after.keys() - before.keys():
        yield "the rerun's count of built kernels is not that of the missing ones"


def cache_is_whole(cache: Path, before: Visible, after: Visible) -> Iterator[str]:
    for entry in entries.read_all(cache):
        if damage := entries.damage(entry):
            yield f"{entry.path}: {damage}"
        # A compiler's output that was cut short would have the right hash, and loads without a GPU.
        elif entries.is_binary(entry.path) and not _has_code(entry.files[entries.binary_name(entry)]):
            yield f"{entry.path}: the device binary is cut short"
    if before.items() - after.items() or any(cache.glob("tlpool/damaged/*")):
        yield "a whole entry was replaced or moved aside"


def _has_code(cubin: bytes) -> bool:
    try:
        file = ELFFile(io.BytesIO(cubin))
        list(file.iter_segments())
        return any(section.name.startswith(".text.") and section.data() for section in file.iter_sections())
    except ELFError:
        return False


def no_process_is_left() -> Iterator[str]:
    def strays() -> list[psutil.Process]:
        rays = set(layers.census()[layers.RAY])
        below = psutil.Process().children(recursive=True)
        return [each for each in below if each not in rays and not layers.is_gone(each)]

    wait(lambda: not strays(), _GRACE_SECONDS, pause=0.1)
    if left := strays():
        yield f"processes were left: {left}"
        layers.send(left, signal.SIGKILL)


def no_file_is_left(cache: Path, scratch: Path) -> Iterator[str]:
    if left := [*scratch.iterdir(), *cache.glob("tlpool/staging/*")]:
        yield f"files were left: {', '.join(map(str, left))}"


def stock_tilelang_loads_all(cache: Path, jobs: int) -> Iterator[str]:
    wanted = sorted({(gpu, step) for gpu, steps in map(caller.work, range(jobs)) for step in steps})
    if len(wanted) != len(visible(cache)):
        yield f"the cache has {len(visible(cache))} entries for {len(wanted)} kernels"
    code = f"""
        from bench.faults.kernels import add
        for gpu, step in {wanted}:
            target("cpu" if gpu == "cpu" else "sm_90a")
            kernel = add(step)
            assert gpu != "cpu" or kernel(torch.zeros(32)).tolist() == [step] * 32
    """
    try:
        stock.assert_hits(cache, code, env={"CUDA_VISIBLE_DEVICES": ""})
    except AssertionError as error:
        yield f"stock TileLang cannot load the cache: {error}"
