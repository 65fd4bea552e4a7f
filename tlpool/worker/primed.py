"""The worker's primed nvcc processes. Whatever goes wrong with one, a plain nvcc can do its work."""

import asyncio
import contextlib
import math
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tlpool.adapter.speedups import native
from tlpool.core.retry import RetryableError
from tlpool.nvcc import host, merge, primed
from tlpool.process import capacity, system
from tlpool.process.children import Children, ProcessGroup, tool_env
from tlpool.process.output import Output

MOST_KEPT = 4  # each holds about 0.4 GB
IDLE_SECONDS = 120
START_SECONDS = 60
AMPLE_MEMORY = 8 << 30  # with this much free, a server spends 0.5 GB more on each for a shorter wait

HeaderKey = tuple[tuple[str, ...], tuple[str, ...]]  # the flags, and the includes that must be equal


class PrimedNvcc:
    """An nvcc that waits at the end of its headers."""

    def __init__(
        self, children: Children, scratch: Path, flags: Sequence[str], includes: Sequence[str]
    ) -> None:
        self.includes = includes
        self.users = 0
        self._children, self._flags = children, flags
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._macros = self._folder / primed.MACROS
        self.command = primed.read_headers(flags, self._folder / primed.HEADERS)
        self._held = contextlib.ExitStack()
        self._held.callback(shutil.rmtree, self._folder, ignore_errors=True)

    async def start(self, library: Path, copies_ahead: bool) -> None:
        headers, for_macros = self._folder / primed.HEADERS, self._folder / primed.HEADERS_FOR_MACROS
        for file in (headers, for_macros):
            file.write_text("".join(self.includes), encoding="utf-8")
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._held.enter_context(self._channel).setblocking(False)
        # By descriptor, since LD_PRELOAD cannot name a path with a space in it.
        opened = self._held.enter_context(library.open("rb"))
        env = {**tool_env(self._folder), primed.CHANNEL: str(theirs.fileno())}
        env |= {primed.AHEAD: "1"} if copies_ahead else {}
        env["LD_PRELOAD"] = f"{env.get('LD_PRELOAD', '')} /proc/{os.getpid()}/fd/{opened.fileno()}"
        with theirs:
            theirs.set_inheritable(True)
            output = self._held.enter_context(contextlib.closing(Output()))
            pid, exited = self._children.spawn(self.command, env, output)
        self._children.watchdog.guard(pid)
        self._held.callback(ProcessGroup(pid, exited, self._children.watchdog).end)
        listing = ["env", f"LD_PRELOAD={env['LD_PRELOAD']}", *primed.list_macros(self._flags, for_macros)]
        async with asyncio.timeout(START_SECONDS):
            await self._children.run(listing, self._folder, START_SECONDS)
            if not self._macros.exists() or not await asyncio.get_running_loop().sock_recv(self._channel, 1):
                raise RetryableError("nvcc did not stop at the end of its headers")

    async def compile(self, units: Sequence[merge.Unit], folder: Path, timeout: float) -> tuple[bool, str]:
        """Like `Children.run`. The PTX is left in the folder."""
        source = folder / "kernels.cu"
        source.write_text(merge.bodies(units), encoding="utf-8")
        preprocess = primed.preprocess(self._flags, self._macros, source)
        succeeded, printed = await self._children.run(preprocess, folder, timeout)
        if not succeeded:
            return False, printed
        with contextlib.ExitStack() as held:
            output = held.enter_context(contextlib.closing(Output()))
            ours, theirs = socket.socketpair()
            held.enter_context(ours).setblocking(False)
            with theirs, open(output.write_end, "wb") as write_end:
                socket.send_fds(self._channel, [bytes(folder)], [theirs.fileno(), write_end.fileno()])
            async with asyncio.timeout(timeout):
                pid = await _number(ours)
                self._children.watchdog.guard(pid)
                held.callback(self._children.watchdog.release, pid)
                held.callback(system.kill, pid)
                ours.send(b"g")
                status = await _number(ours)
                await asyncio.get_running_loop().sock_recv(ours, 1)  # until its last exit handler
                return status == 0, output.take()

    def close(self) -> None:
        self._held.close()


class PrimedPool:
    """A primed nvcc for each of the last few sets of flags."""

    def __init__(self, children: Children, scratch: Path, is_on: bool, is_resident: bool = False) -> None:
        self._is_resident = is_resident
        self._idle_seconds = math.inf if is_resident else IDLE_SECONDS  # a server has its own idle time
        self._children, self._scratch, self._is_on = children, scratch, is_on
        self._kept: dict[HeaderKey, PrimedNvcc] = {}  # least recently used first
        self._timers: dict[HeaderKey, asyncio.TimerHandle] = {}
        self._failed: set[HeaderKey] = set()
        self._library = scratch / "primed.so"
        self.unbuilt: dict[str, str] = {}
        self._built = asyncio.create_task(self._build_library())

    def can_prime(self, key: HeaderKey) -> bool:
        # A user's header may be edited while a primed nvcc still holds the old text.
        return self._is_on and key not in self._failed and merge.has_only_stock_headers(*key)

    def has_room(self, key: HeaderKey, coming: int) -> bool:
        """Whether priming this would push out no other."""
        return key in self._kept or len(self._kept) + coming < MOST_KEPT

    def find(self, key: HeaderKey, units: Sequence[merge.Unit]) -> PrimedNvcc | None:
        nvcc = self._kept.get(key)
        needed = {include for unit in units for include in unit.includes}
        return nvcc if nvcc and needed <= set(nvcc.includes) else None

    async def prime(self, key: HeaderKey, units: Sequence[merge.Unit]) -> None:
        before = [self._kept[key].includes] if key in self._kept else []
        includes = merge.union([*before, *(unit.includes for unit in units)])
        try:
            with contextlib.ExitStack() as on_failure:
                nvcc = PrimedNvcc(self._children, self._scratch, key[0], includes)
                on_failure.callback(nvcc.close)
                await self._built
                copies_ahead = self._is_resident and capacity.memory().available > AMPLE_MEMORY
                await nvcc.start(self._library, copies_ahead)
                on_failure.pop_all()
        except (OSError, RetryableError):
            self.give_up(key)
            return
        self._drop(key)
        self._keep(key, nvcc)

    @contextlib.contextmanager
    def using(self, key: HeaderKey, nvcc: PrimedNvcc) -> Iterator[None]:
        self._keep(key, nvcc)
        nvcc.users += 1
        try:
            yield
        finally:
            nvcc.users -= 1
            if not nvcc.users and self._kept.get(key) is not nvcc:
                nvcc.close()

    def give_up(self, key: HeaderKey) -> None:
        """Until the trouble may have passed, these flags go to a plain nvcc."""
        self._drop(key)
        self._failed.add(key)
        asyncio.get_running_loop().call_later(IDLE_SECONDS, self._failed.discard, key)

    def _keep(self, key: HeaderKey, nvcc: PrimedNvcc) -> None:
        if self._kept.pop(key, None):
            self._timers.pop(key).cancel()
        self._kept[key] = nvcc
        self._timers[key] = asyncio.get_running_loop().call_later(self._idle_seconds, self._drop, key)
        for oldest in list(self._kept)[:-MOST_KEPT]:
            self._drop(oldest)

    def _drop(self, key: HeaderKey) -> None:
        if nvcc := self._kept.pop(key, None):
            self._timers.pop(key).cancel()
            if not nvcc.users:
                nvcc.close()

    async def _build_library(self) -> None:
        command = host.own_library(primed.SOURCE, self._library)
        with contextlib.suppress(OSError, RetryableError):  # opening it then fails
            succeeded, printed = await self._children.run(command, self._scratch, START_SECONDS)
            if self._is_on and not succeeded:
                self.unbuilt["primed_nvcc"] = native.why_unbuilt(printed)


async def _number(reply: socket.socket) -> int:
    if line := await asyncio.get_running_loop().sock_recv(reply, 64):
        return int(line)
    raise RetryableError("a primed nvcc died")
