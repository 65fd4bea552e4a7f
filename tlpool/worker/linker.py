"""Making a kernel's host library, from as much earlier work as possible."""

import asyncio
import contextlib
import hashlib
import tempfile
from pathlib import Path

from tlpool.adapter.releases import speedups
from tlpool.core.retry import RetryableError
from tlpool.nvcc import host
from tlpool.worker.cores import Meter, Stage
from tlpool.worker.tools import ToolRefused, Tools, remember

_PRECOMPILE_SECONDS = 60
_StubKey = tuple[Path, bytes]  # the precompiled header, and the digest of the text


class Linker:
    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._headers: dict[tuple[str, ...], asyncio.Task[Path | None]] = {}
        self._objects: dict[_StubKey, bytes] = {}
        self._blanks: dict[tuple[_StubKey, int], bytes] = {}  # libraries, also by their room for a module

    def precompile(self, stub: host.HostBuild) -> "asyncio.Task[Path | None]":
        key = (stub.compiler, *stub.flags, stub.prelude())
        if key not in self._headers:
            self._headers[key] = asyncio.create_task(self._precompile(stub))
        return self._headers[key]

    async def link(self, stub: host.HostBuild, binary: bytes, meter: Meter) -> bytes:
        if header := await asyncio.shield(self.precompile(stub)):
            with contextlib.suppress(ToolRefused, ValueError):
                return await self._link_quickly(stub, binary, header, meter)
        async with meter.on_core(Stage.FINISH) as slot:
            with self._tools.folder() as folder:
                await self._tools.run(stub.build_plainly(binary, folder / "library.so"), folder, slot, "link")
                return (folder / "library.so").read_bytes()

    async def _link_quickly(self, stub: host.HostBuild, binary: bytes, header: Path, meter: Meter) -> bytes:
        text, constants = stub.generalized()
        table, module = host.table_of(constants), host.module_of(stub.blob, binary)
        key = header, hashlib.sha256(text.encode()).digest()
        room = len(module)
        blank = self._blanks.get((key, room)) or await self._link_blank(
            stub, text, key, len(table), room, meter
        )
        return host.filled_in(blank, table + module)

    async def _link_blank(
        self, stub: host.HostBuild, text: str, key: _StubKey, table: int, room: int, meter: Meter
    ) -> bytes:
        async with meter.on_core(Stage.FINISH) as slot:
            if blank := self._blanks.get((key, room)):  # made while this waited for the core
                return blank
            with self._tools.folder() as folder:
                compiled, library = folder / "stub.o", folder / "library.so"
                if known := self._objects.get(key):
                    compiled.write_bytes(known)
                else:
                    await self._tools.run(stub.compile(text, key[0], compiled), folder, slot, "link")
                    remember(self._objects, key, compiled.read_bytes())
                await self._tools.run(stub.link_blank(compiled, table, room, library), folder, slot, "link")
                blank = library.read_bytes()
        remember(self._blanks, (key, room), blank)
        return blank

    async def _precompile(self, stub: host.HostBuild) -> Path | None:
        if "host_link" not in speedups.on():
            return None  # a link with no header has TileLang's own flags
        with contextlib.suppress(OSError, RetryableError):
            folder = Path(tempfile.mkdtemp(dir=self._tools.scratch))
            header = folder / "prelude.h"
            succeeded, _ = await self._tools.children.run(
                stub.precompile(header), folder, _PRECOMPILE_SECONDS
            )
            return header if succeeded else None
        return None
