"""From a lowered kernel to whole entries: the device binary, then the host library."""

import asyncio
import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tlpool.adapter.releases import speedups
from tlpool.cache import entries, inspection
from tlpool.core.build_context import BuildContext
from tlpool.core.header_copies import HeaderCopies
from tlpool.core.messages import Code, Entry
from tlpool.core.request import Usage
from tlpool.core.retry import RetryableError
from tlpool.nvcc import command, host, merge
from tlpool.nvcc.plan import Plan
from tlpool.process.children import Children, TaskFailure
from tlpool.results import Status
from tlpool.worker.batches import Batches
from tlpool.worker.cores import Cores, CoreSlot, Meter, Stage

REMEMBERED_BYTES = 32 << 20
_PRECOMPILE_SECONDS = 60
_BinaryKey = tuple[str, str]  # a device binary's entry, and the digest of its build context


@dataclass(frozen=True)
class _Binary:
    data: bytes
    usage: Usage


@dataclass
class _Attempt:
    """A compile that others wait for. Its failure is theirs too, or each would fail in turn."""

    seconds: float  # that its job had left
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    failure: TaskFailure | None = None


class Builder:
    def __init__(
        self, cores: Cores, children: Children, scratch: Path, batch: bool, is_resident: bool = False
    ) -> None:
        self._children = children
        self._scratch = scratch
        primes = "primed_nvcc" in speedups.on()
        self._batches = Batches(cores, children, scratch, primes, is_resident) if batch else None
        self._binaries: dict[_BinaryKey, _Binary] = {}  # oldest first
        self._stubs: dict[tuple[Path, bytes], bytes] = {}  # object files, by header and text
        self._compiling: dict[_BinaryKey, _Attempt] = {}
        self._headers: dict[tuple[str, ...], asyncio.Task[Path | None]] = {}

    async def finish(
        self,
        plan: Plan,
        meter: Meter,
        copies: HeaderCopies | None,
        context: BuildContext,
        roots: Sequence[str],
        reuse: bool = True,
    ) -> tuple[tuple[Entry, ...], Usage]:
        if plan.device is None or plan.host is None:
            return plan.entries, plan.usage
        (path,) = [entry.path for entry in plan.entries if entries.is_binary(entry.path)]
        device = plan.device
        if copies:
            nvcc, *flags = device.command
            device = command.DeviceBuild((nvcc, *copies.flags(flags)), copies.source(device.source))
        binary = await (
            self._binary(path, context, device, meter, roots) if reuse else self._compile(device, meter, None)
        )
        library = await self._link(plan.host, binary.data, meter)
        filled = []
        for entry in plan.entries:
            (name,) = [name for name, data in entry.files.items() if data == host.PLACEHOLDER]
            filled.append(entries.with_file(entry, name, binary.data if entry.path == path else library))
        return tuple(filled), binary.usage.with_launch(plan.usage)

    def forget_binaries(self, context: BuildContext) -> None:
        digest = context.digest()
        self._binaries = {key: binary for key, binary in self._binaries.items() if key[1] != digest}

    def copy_code(self, code: Code, cwd: str) -> HeaderCopies:
        copies = HeaderCopies(str(self._scratch / f"code-{code.digest}"), cwd)
        copies.write(code.files)
        return copies

    def forget_code(self, digest: str) -> None:
        shutil.rmtree(self._scratch / f"code-{digest}", ignore_errors=True)

    def precompile(self, stub: host.HostBuild) -> "asyncio.Task[Path | None]":
        key = (stub.compiler, *stub.flags, stub.prelude())
        if key not in self._headers:
            self._headers[key] = asyncio.create_task(self._precompile(stub))
        return self._headers[key]

    async def _binary(
        self,
        path: str,
        context: BuildContext,
        device: command.DeviceBuild,
        meter: Meter,
        roots: Sequence[str] = (),
    ) -> _Binary:
        """Kernels that differ only in their grid share one device source, which is compiled once."""
        key = path, context.digest()
        while other := self._compiling.get(key):
            await other.ended.wait()
            if other.failure and other.failure.status is Status.FAILED:
                raise TaskFailure(Status.FAILED, other.failure.error, other.failure.rejected)
            if other.failure and meter.remaining <= other.seconds:
                raise meter.expired("nvcc")
        if known := self._binaries.get(key) or self._from_cache(path, context, roots):
            return known
        attempt = self._compiling[key] = _Attempt(meter.remaining)
        try:
            binary = await self._compile(device, meter, self._batches)
        except TaskFailure as failure:
            attempt.failure = failure
            raise
        finally:
            self._compiling.pop(key).ended.set()
        _remember(self._binaries, key, binary, lambda kept: len(kept.data))
        return binary

    def _from_cache(self, path: str, context: BuildContext, roots: Sequence[str]) -> _Binary | None:
        for root in roots if context.is_plain else ():  # a device binary has no record of its context
            with contextlib.suppress(OSError):
                entry = entries.read(Path(root), path)
                if entries.damage(entry) is None and context.nvcc in (None, inspection.nvcc(entry)):
                    return _Binary(entry.files[entries.binary_name(entry)], Usage())
        return None

    async def _compile(self, device: command.DeviceBuild, meter: Meter, batches: Batches | None) -> _Binary:
        cost = max(meter.seconds.get("lower", 0.0), 0.05)
        if module := batches and await batches.ptx(device, meter, cost):
            async with meter.on_core(Stage.FINISH, len(module)) as slot:
                with contextlib.suppress(_Refused):  # the error should be that of a build of its own
                    return await self._nvcc(device, "kernel.ptx", module, slot, "ptxas")
        async with meter.on_core(Stage.BATCH, cost) as slot:
            return await self._nvcc(device, merge.SOURCE_NAME, device.source, slot, "nvcc")

    async def _nvcc(
        self, device: command.DeviceBuild, name: str, text: str, slot: CoreSlot, phase: str
    ) -> _Binary:
        with self._folder() as folder:
            (folder / name).write_text(text, encoding="utf-8")
            printed = await self._run(device.compile(folder / name, folder / "binary"), folder, slot, phase)
            if device.is_verbose():
                slot.meter.log += printed
            return _Binary((folder / "binary").read_bytes(), command.usage(printed))

    async def _link(self, stub: host.HostBuild, binary: bytes, meter: Meter) -> bytes:
        header = await asyncio.shield(self.precompile(stub))
        async with meter.on_core(Stage.FINISH) as slot:
            with self._folder() as folder:
                library = folder / "library.so"
                if header:
                    with contextlib.suppress(_Refused):
                        return await self._link_quickly(stub, binary, header, library, slot)
                await self._run(stub.build_plainly(binary, library), folder, slot, "link")
                return library.read_bytes()

    async def _link_quickly(
        self, stub: host.HostBuild, binary: bytes, header: Path, library: Path, slot: CoreSlot
    ) -> bytes:
        text, constants = stub.generalized()
        key, compiled = (header, hashlib.sha256(text.encode()).digest()), library.with_name("stub.o")
        if known := self._stubs.get(key):
            compiled.write_bytes(known)
        else:
            await self._run(stub.compile(text, header, compiled), library.parent, slot, "link")
            _remember(self._stubs, key, compiled.read_bytes(), len)
        await self._run(stub.link(compiled, constants, binary, library), library.parent, slot, "link")
        return library.read_bytes()

    async def _precompile(self, stub: host.HostBuild) -> Path | None:
        if "host_link" not in speedups.on():
            return None  # a link with no header has TileLang's own flags
        with contextlib.suppress(OSError, RetryableError):
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            header = folder / "prelude.h"
            succeeded, _ = await self._children.run(stub.precompile(header), folder, _PRECOMPILE_SECONDS)
            return header if succeeded else None
        return None

    async def _run(self, tool: list[str], folder: Path, slot: CoreSlot, phase: str) -> str:
        async with slot.phase(phase):
            succeeded, printed = await self._children.run(tool, folder, slot.meter.remaining)
        if not succeeded:
            errors = command.errors(printed.replace(f"{folder}{os.sep}", ""))
            raise _Refused(
                Status.FAILED, f"{Path(tool[0]).name}: {errors or 'failed with no message'}", bool(errors)
            )
        return printed

    @contextlib.contextmanager
    def _folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._scratch, ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def _remember(kept: dict[Any, Any], key: Any, value: Any, size: Callable[[Any], int]) -> None:
    kept[key] = value
    while sum(map(size, kept.values())) > REMEMBERED_BYTES:
        del kept[next(iter(kept))]


class _Refused(TaskFailure):
    """A compiler rejected its input."""
