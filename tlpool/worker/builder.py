"""From a lowered kernel to whole entries: the device binary, then the host library."""

import asyncio
import contextlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tlpool.adapter.releases import speedups
from tlpool.cache import entries, inspection
from tlpool.core.build_context import BuildContext
from tlpool.core.header_copies import HeaderCopies
from tlpool.core.messages import Code, Entry
from tlpool.core.request import Usage
from tlpool.nvcc import command, host, merge
from tlpool.nvcc.plan import Plan
from tlpool.process.children import Children, TaskFailure
from tlpool.results import Status
from tlpool.worker.batches import Batches
from tlpool.worker.cores import Cores, CoreSlot, Meter, Stage
from tlpool.worker.linker import Linker
from tlpool.worker.tools import ToolRefused, Tools, remember

_KEPT_COMMANDS = 256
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
        self._tools = Tools(children, scratch)
        self.linker = Linker(self._tools)
        self._scratch = scratch
        primes = "primed_nvcc" in speedups.on()
        self._batches = Batches(cores, children, scratch, primes, is_resident) if batch else None
        self.unbuilt = self._batches.unbuilt if self._batches else {}  # speed-ups, as it turns out
        self._binaries: dict[_BinaryKey, _Binary] = {}  # oldest first
        self._ptxas: dict[tuple[str, ...], list[str]] = {}  # by nvcc's command; empty where nvcc must run it
        self._compiling: dict[_BinaryKey, _Attempt] = {}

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
        library = await self.linker.link(plan.host, binary.data, meter)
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
        remember(self._binaries, key, binary, lambda kept: len(kept.data))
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
                with contextlib.suppress(ToolRefused):  # the error should be that of a build of its own
                    return await self._assemble(device, module, slot)
        async with meter.on_core(Stage.BATCH, cost) as slot:
            with self._tools.folder() as folder:
                source, output = folder / merge.SOURCE_NAME, folder / "binary"
                source.write_text(device.source, encoding="utf-8")
                printed = await self._tools.run(device.compile(source, output), folder, slot, "nvcc")
                if device.is_verbose():
                    meter.log += printed
                return _Binary(output.read_bytes(), command.usage(printed))

    async def _assemble(self, device: command.DeviceBuild, module: str, slot: CoreSlot) -> _Binary:
        """nvcc starts five processes to run ptxas, so it is asked once how it would."""
        with self._tools.folder() as folder:
            source, output = folder / "kernel.ptx", folder / "binary"
            source.write_text(module, encoding="utf-8")
            words = device.compile(source, output)
            if device.command not in self._ptxas:
                dry_run = await self._tools.run([*words, "--dryrun"], folder, slot, "ptxas")
                ptxas = command.ptxas_in(dry_run, source, output) or []
                remember(self._ptxas, device.command, ptxas, lambda _: 1, _KEPT_COMMANDS)
            if ptxas := self._ptxas[device.command]:
                words = [*ptxas, str(source), "-o", str(output)]
            printed = await self._tools.run(words, folder, slot, "ptxas")
            return _Binary(output.read_bytes(), command.usage(printed))
