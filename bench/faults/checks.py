"""What must hold in every area. Each check yields what is wrong."""

import io
import json
import signal
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import psutil
from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from bench.faults import layers
from bench.faults.round import Kernel, wait
from tests.support import stock
from tlpool.cache import entries

Visible = dict[str, int]  # the kernels' entries, with their inodes

_GRACE_SECONDS = 120  # a warm parent that is importing notices its worker's death only afterwards
# Each cache is read in a fork, so that TileLang's memory of one cannot stand in for another.
_LOAD = """
import json, os
from bench.faults.kernels import SIZE, add

for cache, kernels in WANTED.items():
    if pid := os.fork():
        assert not os.waitpid(pid, 0)[1], f"loading {cache} crashed"
        continue
    tilelang.env.TILELANG_CACHE_DIR = cache
    for gpu, step in kernels:
        target("cpu" if gpu == "cpu" else "sm_90a")
        try:
            kernel = add(step)
            assert gpu != "cpu" or kernel(torch.zeros(SIZE)).tolist() == [step] * SIZE, "wrong numbers"
        except Exception as error:
            print("\\nnot loaded:", json.dumps([cache, gpu, step, str(error)[:300]]), flush=True)
    os._exit(0)
"""


def visible(cache: Path) -> Visible:
    return {str(folder): folder.stat().st_ino for folder in cache.glob("*/*/kernels/*")}


def cache_is_whole(cache: Path, before: Visible) -> Iterator[str]:
    for entry in entries.read_all(cache):
        if damage := entries.damage(entry):
            yield f"{entry.path}: {damage}"
        # A compiler's output that was cut short would have the right hash, and loads without a GPU.
        elif entries.is_binary(entry.path) and not _has_code(entry.files[entries.binary_name(entry)]):
            yield f"{entry.path}: the device binary is cut short"
    if before.items() - visible(cache).items() or any(cache.glob("tlpool/damaged/*")):
        yield "a whole entry was replaced or moved aside"


def _has_code(cubin: bytes) -> bool:
    try:
        file = ELFFile(io.BytesIO(cubin))
        list(file.iter_segments())
        return any(section.name.startswith(".text.") and section.data() for section in file.iter_sections())
    except ELFError:
        return False


def no_process_is_left(seconds: float = _GRACE_SECONDS) -> Iterator[str]:
    def strays() -> list[psutil.Process]:
        rays = set(layers.census()[layers.RAY])
        below = psutil.Process().children(recursive=True)
        return [each for each in below if each not in rays and not layers.is_gone(each)]

    wait(lambda: not strays(), seconds, pause=0.2)
    if left := strays():
        yield f"processes were left: {[each.as_dict(['pid', 'status', 'cmdline']) for each in left]}"
        layers.send(left, signal.SIGKILL)


def no_file_is_left(cache: Path, scratch: Path) -> Iterator[str]:
    if left := [*scratch.iterdir(), *cache.glob("tlpool/staging/*")]:
        yield f"files were left: {', '.join(map(str, left))}"


def stock_tilelang_loads(caches: Mapping[Path, Mapping[Kernel, bool]]) -> Iterator[str]:
    """For each cache: every kernel that was asked for, and whether it must be there.

    Every entry must load, and without a compile.
    """
    wanted = {str(cache): list(kernels) for cache, kernels in caches.items()}
    code = f"WANTED = {wanted}\n{_LOAD}"
    try:
        printed = stock.assert_hits(next(iter(caches)), code, env={"CUDA_VISIBLE_DEVICES": ""})
    except AssertionError as error:
        yield f"stock TileLang cannot load the cache: {error}"
        return
    loaded = {cache: len(kernels) for cache, kernels in caches.items()}
    for line in printed.splitlines():
        if line.startswith("not loaded:"):
            cache, gpu, step, error = json.loads(line.partition(":")[2])
            loaded[Path(cache)] -= 1
            if "cache miss" not in error:
                yield f"stock TileLang cannot use add({step}) for {gpu} in {cache}: {error}"
            elif caches[Path(cache)][gpu, step]:
                yield f"a false success: stock TileLang would compile add({step}) for {gpu} in {cache}"
    for cache, count in loaded.items():
        if count != len(visible(cache)):
            yield f"{cache} has {len(visible(cache))} entries, and stock TileLang loaded {count}"


def no_result_is_false(report: Mapping, cache: Path, may_fail: bool = False) -> Iterator[str]:
    """`report` is what `tlpool warm --report` wrote."""
    keys: Collection[str] = {Path(entry).name for entry in visible(cache)}
    for result in report["results"]:
        if result["status"] not in ("built", "cached"):
            if not may_fail:
                yield f"a job ended as {result['status']}: {result['error']}"
        elif not result["artifacts"] or any(each["key"] not in keys for each in result["artifacts"]):
            yield f"a job is {result['status']}, but its entry is not in the cache"
