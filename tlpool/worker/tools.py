"""Running a compiler or a linker on a task's core, against the task's deadline."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tlpool.nvcc import command
from tlpool.process.children import Children, TaskFailure
from tlpool.results import Status
from tlpool.worker.cores import CoreSlot

_REMEMBERED_BYTES = 32 << 20


class ToolRefused(TaskFailure):
    """A compiler rejected its input."""


class Tools:
    def __init__(self, children: Children, scratch: Path) -> None:
        self.children = children
        self.scratch = scratch

    async def run(self, tool: list[str], folder: Path, slot: CoreSlot, phase: str) -> str:
        async with slot.phase(phase):
            slot.meter.trace_command(tool)
            succeeded, printed = await self.children.run(tool, folder, slot.meter.remaining)
        if not succeeded:
            errors = command.errors(printed.replace(f"{folder}{os.sep}", ""))
            raise ToolRefused(
                Status.FAILED, f"{Path(tool[0]).name}: {errors or 'failed with no message'}", bool(errors)
            )
        return printed

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as folder:
            yield Path(folder)


def remember(
    kept: dict[Any, Any],
    key: Any,
    value: Any,
    size: Callable[[Any], int] = len,
    limit: int = _REMEMBERED_BYTES,
) -> None:
    """Keep a tool's output, and forget the oldest ones past the limit."""
    kept[key] = value
    while sum(map(size, kept.values())) > limit:
        del kept[next(iter(kept))]
