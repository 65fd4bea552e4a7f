"""A supervisor's side of its processes: starting them, keeping their deadlines, and ending them."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tlpool.core import elf
from tlpool.core.retry import RetryableError
from tlpool.process import framing, limits, system, tree
from tlpool.process.fork_server import Failed
from tlpool.process.output import Output
from tlpool.process.watchdog import KillReason, Watchdog
from tlpool.results import Status

MAX_ANSWER_BYTES = 1 << 30
_KILLED = re.compile(r"Killed( signal|$)|signal 9", re.M)  # what a compiler says of its own child


class TaskFailure(Exception):
    """A task ends badly through its own fault."""

    def __init__(self, status: Status, error: str, rejected: bool = False) -> None:
        super().__init__(error)
        self.status, self.error, self.rejected = status, error, rejected


class OverLimit(TaskFailure, RetryableError):
    """Too much memory was taken: a failure if it ran for one task, and retryable if several shared it."""


def _kill_error(kill_reason: KillReason, who: str, when: str = "") -> Exception:
    if not kill_reason.own_fault:
        return RetryableError(f"{who} {kill_reason.reason}")
    return OverLimit(
        Status.FAILED,
        f"{who[0].upper()}{who[1:]} {kill_reason.reason}{when}. Set {limits.JOB_MEMORY} to allow more.",
    )


def tool_env(folder: Path) -> dict[str, str]:
    # The caller's NVCC_*_FLAGS are in the command already.
    env = {name: value for name, value in os.environ.items() if not re.fullmatch(r"NVCC_\w+_FLAGS", name)}
    env.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")  # fewer page faults in ptxas
    return {**env, "TMPDIR": str(folder)}


class ProcessGroup:
    """A child and its process group. It is ended when the child exits, since its id may then be reused."""

    def __init__(
        self, pid: int, exited: "asyncio.Future[int | None]", watchdog: Watchdog, folder: Path | None = None
    ) -> None:
        self._pid: int | None = pid
        self._watchdog, self._folder = watchdog, folder
        self._kill_reason: KillReason | None = None
        exited.add_done_callback(lambda _: self.end())

    @property
    def kill_reason(self) -> KillReason | None:
        return self._watchdog.kill_reason(self._pid) if self._pid else self._kill_reason

    def end(self) -> None:
        if pid := self._pid:
            tree.end(lambda: [pid])
            self._kill_reason = self.kill_reason
            self._watchdog.release(self._pid)
            self._pid = None
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)


class Children:
    """A supervisor's own children: those that it started, and orphans that it adopted."""

    def __init__(self) -> None:
        self.watchdog = Watchdog()
        self._exits: dict[int, asyncio.Future[int | None]] = {}
        asyncio.get_running_loop().add_signal_handler(signal.SIGCHLD, self._reap)

    def spawn(
        self, command: Sequence[str], env: Mapping[str, str], output: Output
    ) -> tuple[int, asyncio.Future[int | None]]:
        actions = [(os.POSIX_SPAWN_DUP2, output.write_end, target) for target in (1, 2)]
        try:
            pid = os.posix_spawnp(
                command[0], list(command), env, file_actions=actions, setpgroup=0, setsigdef=[signal.SIGPIPE]
            )
        finally:
            os.close(output.write_end)
        self._exits[pid] = asyncio.get_running_loop().create_future()
        return pid, self._exits[pid]

    async def run(self, command: Sequence[str], folder: Path, timeout: float) -> tuple[bool, str]:
        """Whether a tool succeeded, and its output. Raises TimeoutError, having killed its group."""
        with contextlib.closing(Output()) as output:
            pid, exited = self.spawn(command, tool_env(folder), output)
            self.watchdog.guard(pid)
            group = ProcessGroup(pid, exited, self.watchdog)
            try:
                async with asyncio.timeout(timeout):
                    code = await asyncio.shield(exited)
            finally:
                group.end()
            text = output.take()
        name = Path(command[0]).name
        if group.kill_reason:
            raise _kill_error(group.kill_reason, f"the compiler {name}")
        if code in (-signal.SIGKILL, 128 + signal.SIGKILL) or (code and _KILLED.search(text)):
            raise RetryableError(f"{name} was killed, perhaps for lack of memory")
        if code and "No space left on device" in text:
            raise RetryableError(f"{name} could not write: No space left on device")
        if code == 0 and "-o" in command and _is_cut_short(Path(command[command.index("-o") + 1])):
            raise RetryableError(f"the output of {name} was cut short")  # ptxas exits with 0 on a full disk
        return code == 0, text

    def kill_orphans(self) -> None:
        def orphans() -> list[int]:
            seen = self.watchdog.descendants.scan()
            return [pid for pid in seen if seen[pid].parent == os.getpid() and pid not in self._exits]

        tree.end(orphans)

    def kill_all(self) -> None:
        """Returns once they are gone."""
        scan = self.watchdog.descendants.scan
        # A fork server goes last: should this process be killed meanwhile, that one ends the rest.
        tree.end(lambda: [pid for pid in reversed(scan()) if pid not in self._exits])
        tree.end(scan)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if exited := self._exits.pop(ended[0], None):
                    exited.set_result(os.waitstatus_to_exitcode(ended[1]))


def _is_cut_short(file: Path) -> bool:
    with contextlib.suppress(FileNotFoundError), file.open("rb") as stream:
        return elf.is_cut_short(start := stream.read(4)) and elf.is_cut_short(start + stream.read())
    return False


class ForkedProcess:
    """A fork server or one of its forks, as the supervisor sees it."""

    def __init__(
        self, channel: socket.socket, replies: framing.Decoder, scratch: Path, watchdog: Watchdog
    ) -> None:
        channel.setblocking(False)
        self.output = Output()
        self._channel, self._replies = channel, replies
        self._scratch = scratch
        self._watchdog = watchdog
        self._pid: int | None = None
        self.folder = scratch
        self._group: ProcessGroup | None = None
        self.exited: asyncio.Future[int | None] = asyncio.get_running_loop().create_future()
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    @classmethod
    def start(
        cls, program: str, replies: Any, children: Children, scratch: Path, env: Mapping[str, str]
    ) -> "ForkedProcess":
        """Start a module that runs a `ForkServer`."""
        ours, theirs = socket.socketpair()
        with theirs:
            theirs.set_inheritable(True)
            server = cls(ours, framing.Decoder(replies | Failed), scratch, children.watchdog)
            command = [sys.executable, "-P", "-u", "-m", program, str(theirs.fileno()), str(scratch)]
            env = {**env, "TMPDIR": str(scratch)}  # or a compiler that is killed with it would leave files
            server._pid, server.exited = children.spawn(command, env, server.output)
            server._group = ProcessGroup(server._pid, server.exited, children.watchdog)
        return server

    @property
    def alive(self) -> bool:
        return self._pid is not None and not self.exited.done()

    async def fork(self) -> "ForkedProcess":
        ours, theirs = socket.socketpair()
        child = ForkedProcess(ours, self._replies, self._scratch, self._watchdog)
        status, their_status = os.pipe()
        born = child._watch(status)
        try:
            try:
                socket.send_fds(
                    self._channel, [b"f"], [theirs.fileno(), child.output.write_end, their_status]
                )
            finally:
                theirs.close()
                os.close(child.output.write_end)
                os.close(their_status)
            async with asyncio.timeout(limits.silence_seconds() / 2):
                child._pid = await born
            self._watchdog.guard(child._pid)
            child.folder = self._scratch / str(child._pid)
            child._group = ProcessGroup(child._pid, child.exited, self._watchdog, child.folder)
            child.folder.mkdir(exist_ok=True)
        except (TimeoutError, EOFError, ConnectionError, BlockingIOError):
            child.close()
            self.close()
            raise RetryableError("a parent process died or stopped answering") from None
        except BaseException:
            child.close()  # it exits on finding its channel closed
            raise
        return child

    async def ask(self, step: object, phase: str, timeout: float, compiles: bool = False) -> Any:
        """Have it do a step. Raises TimeoutError, and leaves the process for `stack` to look at."""
        self._streams = self._streams or await asyncio.open_unix_connection(sock=self._channel)
        reader, writer = self._streams
        if step:
            writer.write(framing.frame(framing.encode(step)))
        reading = asyncio.ensure_future(framing.receive_async(reader, MAX_ANSWER_BYTES))
        try:
            async with asyncio.timeout(timeout):
                # Not the channel alone: a grandchild may hold it open.
                either: list[asyncio.Future[Any]] = [reading, self.exited]
                await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                await asyncio.wait([reading], timeout=0.2)
                if reading.done() and isinstance(reading.exception(), framing.TooLarge):
                    raise TaskFailure(
                        Status.FAILED,
                        f"The job's kernels pass the limit of {MAX_ANSWER_BYTES >> 30} GiB in phase {phase}. "
                        "Split it into several jobs.",
                    )
                if not reading.done() or reading.exception():
                    raise self._death(await asyncio.shield(self.exited), phase)
        finally:
            if not reading.cancel():
                reading.exception()
        answer = self._replies.decode(reading.result())
        if isinstance(answer, Failed):
            if compiles and _KILLED.search(f"{answer.error}\n{self.output.peek()}"):
                raise RetryableError("a compiler was killed, perhaps for lack of memory")
            raise TaskFailure(Status.FAILED, answer.error, rejected=compiles)
        return answer

    async def stack(self) -> str:
        """Where the process is now."""
        if self._pid is not None and self.alive:
            system.kill(self._pid, signal.SIGUSR1)
        for _ in range(10):
            await asyncio.sleep(0.05)
            if stack := self.output.take_stack():
                return stack
        return ""

    def close(self) -> None:
        if self._group:
            self._group.end()
        self._pid = None
        self.output.close()
        if self._streams:
            self._streams[1].transport.abort()
        else:
            self._channel.close()

    def _watch(self, status: int) -> asyncio.Future[int]:
        """The parent writes two lines: the child's process id, then its exit status."""
        loop = asyncio.get_running_loop()
        born: asyncio.Future[int] = loop.create_future()
        numbers: list[int] = []

        def read() -> None:
            data = os.read(status, 64)
            numbers.extend(map(int, data.split()))
            if not born.done():
                born.set_result(numbers[0]) if numbers else born.set_exception(EOFError())
                born.exception()
            if not data:
                loop.remove_reader(status)
                os.close(status)
                self.exited.set_result(numbers[1] if len(numbers) > 1 else None)

        loop.add_reader(status, read)
        return born

    def _death(self, code: int | None, phase: str) -> Exception:
        if kill_reason := self._group and self._group.kill_reason:
            return _kill_error(kill_reason, "the process", f" in phase {phase}")
        if code is None:
            return RetryableError("a parent process died")
        if code == -signal.SIGKILL:
            return RetryableError(f"the process was killed in phase {phase}, perhaps for lack of memory")
        how = (
            f"died of {signal.strsignal(-code)} (signal {-code})"
            if code < 0
            else f"exited with status {code}"
        )
        return TaskFailure(Status.CRASHED, f"The process {how} in phase {phase}.{self.output.take_stack()}")
