"""The inside of a process that a `WorkerHandle` starts. It leaves nothing when its owner hangs up or dies."""

import asyncio
import contextlib
import os
import resource
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from tlpool.core.retry import RetryableError
from tlpool.process import framing, scratch, system
from tlpool.process.children import Children


@dataclass(frozen=True)
class Supervisor:
    children: Children
    scratch: Path
    _reader: asyncio.StreamReader
    _writer: asyncio.StreamWriter

    async def receive(self) -> bytes:
        return await framing.receive_async(self._reader)

    def tell(self, message: object) -> None:
        if not self._writer.is_closing():
            self._writer.write(framing.frame(framing.encode(message)))


def main(program: Callable[[Supervisor], Awaitable[object]]) -> None:
    owner = os.getppid()
    system.wake_when_orphaned()
    system.reset_signals()
    system.adopt_orphans()
    with contextlib.suppress(ValueError, OSError):  # each child takes several descriptors
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crashed job would leave half a gigabyte
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    asyncio.run(_run(program, channel, Path(sys.argv[2]), owner))


async def _run(
    program: Callable[[Supervisor], Awaitable[object]], channel: socket.socket, folder: Path, owner: int
) -> None:
    children = Children()

    async def watch() -> None:
        while os.getppid() == owner:  # the channel may outlive the owner, in a process that the owner forked
            children.kill_orphans()
            await asyncio.sleep(0.5)
        raise EOFError

    try:
        with scratch.owning(folder):
            try:
                streams = await asyncio.open_unix_connection(sock=channel)
                await asyncio.gather(program(Supervisor(children, folder, *streams)), watch())
            finally:
                children.kill_all()  # the owner takes a removed scratch folder to mean that this is done
    except (EOFError, RetryableError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(0)  # the tasks' own clean-up has nothing left to do
