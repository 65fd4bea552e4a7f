"""Having stock TileLang build a request into a scratch cache.

For CUDA's default backend, TileLang's nvcc and g++ commands are noted and not run. The entries then
hold a placeholder, and the worker finishes them once the device binary exists.
"""

import contextlib
import functools
import math
import os
import subprocess
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import tilelang

from tlpool.adapter import context, environment, keys, upstream
from tlpool.adapter.capture import Captured
from tlpool.adapter.lowering import backends, cutedsl
from tlpool.adapter.releases import speedups, versions
from tlpool.cache import entries
from tlpool.core import differences, headers
from tlpool.core.header_copies import HeaderCopies
from tlpool.core.request import Request, Usage
from tlpool.nvcc import cubin, host
from tlpool.nvcc.command import DeviceBuild
from tlpool.nvcc.plan import Plan


def restore(request: Request) -> Captured:
    """The call for a request that was made in another process."""
    here = msgspec.structs.replace(request, entry=keys.entry_of(request.key))
    if here.entry != request.entry:  # another version's TIR may not even load
        _refuse(here, request)
    cache, args, kwargs = keys.to_call(request)
    key, inputs = keys.key_of(cache, *args, **kwargs)
    if key != request.key:
        _refuse(keys.to_request(key, inputs), request)
    return Captured(request, cache, args, kwargs)


def _refuse(here: Request, request: Request) -> NoReturn:
    found = differences.between(here, request, differences.Sides("here", "where it was asked for"))
    raise RuntimeError(f"This machine gives the kernel another key. {'; '.join(found) or differences.UNSEEN}")


def lower(captured: Captured, scratch: Path, kept: Path | None = None) -> Plan:
    """`kept` is as for `Compilers`."""
    request = captured.request
    tilelang.env.TILELANG_CACHE_DIR = str(scratch)
    taken, compilers = _Commands(), backends.Compilers(request, scratch, kept)
    pooled = request.is_poolable and "pooled_nvcc" in speedups.on()
    with versions.staging_in(scratch), taken.in_place_of_compilers() if pooled else compilers.watched():
        kernel = keys.stock_cached(captured.cache, *captured.args, **captured.kwargs)
        if not (entry := scratch / request.entry).is_dir():
            versions.save_again(captured.cache, request.key, kernel)
    if not entry.is_dir():
        raise RuntimeError(f"TileLang compiled the kernel and saved no {request.entry}. See the job's log.")
    usage = Usage() if request.kind == "c" else _launch_needs(kernel)
    if request.backend == "cutedsl":
        usage = cutedsl.add_cubin(captured.cache, kernel, entry).with_launch(usage)
    elif request.is_poolable and not pooled:
        usage = cubin.usage(b"".join(map(Path.read_bytes, entry.glob("*.so")))).with_launch(usage)
    elif not pooled:
        usage = compilers.usage(kernel).with_launch(usage)
    return Plan(tuple(entries.read_all(scratch)), usage, taken.device, taken.host)


class _Commands:
    def __init__(self) -> None:
        self.device: DeviceBuild | None = None
        self.host: host.HostBuild | None = None

    @contextlib.contextmanager
    def in_place_of_compilers(self) -> Iterator[None]:
        stock_fsync, os.fsync = os.fsync, lambda fd: None  # scratch files need not outlive a crash
        with (
            contextlib.ExitStack() as undo,
            upstream.patch("nvcc.subprocess", backends.with_replaced(subprocess, Popen=self._nvcc)),
            upstream.patch("cc.subprocess", backends.with_replaced(subprocess, Popen=self._gxx)),
        ):
            undo.callback(setattr, os, "fsync", stock_fsync)
            yield

    def _nvcc(self, command: list[str], **_: Any) -> Any:
        *flags, dash_o, output, source = command
        if dash_o != "-o" or self.device is not None:
            raise RuntimeError(f"TileLang runs nvcc in a way that tlpool does not know: {command}")
        before, after = environment.nvcc_flags()
        copies = HeaderCopies.given()  # it knows the caller's folder, which this node may lack
        words = [*before, *flags[1:], *after]
        words = headers.anchored(copies.flags(words) if copies else words, context.working_folder())
        self.device = DeviceBuild((flags[0], *words), Path(source).read_text())
        return _finished(output)

    def _gxx(self, command: list[str], **_: Any) -> Any:
        if command[1:] == ["-dumpmachine"]:
            return _finished(None, _machine_of(command[0]))
        compiler, *flags, stub, array = command
        at = flags.index("-o")
        blob = host.blob_of(Path(array).read_text())
        host.fill(blob, b"")  # raises here, and not in the worker, if the layout is unknown
        self.host = host.HostBuild(compiler, (*flags[:at], *flags[at + 2 :]), Path(stub).read_text(), blob)
        return _finished(flags[at + 1])


def _finished(output: str | None, printed: bytes = b"") -> Any:
    if output:
        Path(output).write_bytes(host.PLACEHOLDER)
    return types.SimpleNamespace(returncode=0, communicate=lambda timeout=None: (printed, b""))


@functools.cache
def _machine_of(compiler: str) -> bytes:
    return subprocess.check_output([compiler, "-dumpmachine"])


def _launch_needs(kernel: Any) -> Usage:
    """Threads and dynamic shared memory, which the lowered functions state."""
    threads, shared = [], []
    module = getattr(getattr(kernel, "artifact", None), "device_mod", None)
    for function in module.functions.values() if module is not None else ():
        extents = dict(function.attrs.get("thread_extent", {}))
        with contextlib.suppress(TypeError):  # a symbolic size is not known
            shared.append(int(function.attrs.get("dyn_shared_memory_buf", 0)))
        with contextlib.suppress(TypeError):
            threads.append(math.prod(int(extents[axis]) for axis in extents if axis.startswith("threadIdx")))
    return Usage(shared_memory=max(shared, default=None), threads=max(threads, default=None))
