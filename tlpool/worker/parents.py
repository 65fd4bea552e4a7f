"""The processes that jobs are forked from: the warm parent, and one for each module and GPU type."""

import asyncio
import math
import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from tlpool.core.messages import Call, Code, KernelRequest
from tlpool.core.retry import RetryableError
from tlpool.core.user_files import stamp
from tlpool.nvcc.host import HostBuild
from tlpool.process import framing
from tlpool.process.children import Children, ForkedProcess, TaskFailure
from tlpool.process.fork_server import START_SECONDS
from tlpool.results import Status
from tlpool.worker import imports, steps
from tlpool.worker.cores import Meter, Stage

SLOW_IMPORT_SECONDS = 2
SPARE_PARENTS = 8

_THREADED = "tlpool: {} leaves threads or processes at work, which a fork lacks, so each job imports it.\n"
WARM_ENV = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # or the import starts the driver, and a fork's cuInit segfaults
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "TILELANG_PRINT_ON_COMPILATION": "0",
    "TILELANG_DISABLE_CACHE": "0",
    "TLPOOL_LOG": "0",  # a job's own log stays as it is
    "TQDM_DISABLE": "1",
}


@dataclass(eq=False)
class Parent:
    """A module parent. Jobs that need it while it imports share that one import."""

    above: "Parent | None"
    meter: Meter
    code: str | None
    task: "asyncio.Task[None]" = field(init=False)
    running: asyncio.Event = field(default_factory=asyncio.Event)
    began: float = 0.0
    python: ForkedProcess | None = None
    files: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    asked: tuple[KernelRequest, ...] = ()
    failure: TaskFailure | RetryableError | None = None
    stack: str | None = None
    waiters: int = 0
    users: int = 0
    retired: bool = False

    def is_stale(self, deadline: float) -> bool:
        if not self.task.done():
            self.note_files()
        if any(stamp(file) != then for file, then in self.files.items()):
            return True
        if self.failure:
            # A hang is remembered, or each queued job would wait out its own deadline in turn.
            hung = isinstance(self.failure, TaskFailure) and self.failure.status is Status.TIMEOUT
            return not hung or deadline > self.meter.charged + 1
        return self.task.done() and not (self.python and self.python.alive)

    def note_files(self) -> None:
        """Of an import that may never end."""
        own = imports.read_so_far(self.python.folder) if self.python else {}
        self.files = {**(self.above.files if self.above else {}), **self.files, **own}


class Parents:
    def __init__(self, children: Children, scratch: Path, code: Mapping[str, Code]) -> None:
        self._children = children
        self._scratch = scratch
        self._code = code
        self._warm: ForkedProcess | None = None
        self._warming = asyncio.Lock()
        self._parents: dict[bytes, Parent] = {}  # least recently used first
        self.stub: HostBuild | None = None
        self.unbuilt: dict[str, str] = {}  # the speed-ups whose libraries could not be made

    async def warm(self) -> ForkedProcess:
        async with self._warming:
            if self._warm is None or not self._warm.alive:
                if self._warm:
                    self._warm.close()
                self._warm = await self._start_warm()
            return self._warm

    async def acquire(self, call: Call, meter: Meter, on_slow: Callable[[], None]) -> Parent:
        """The parent that has imported the job's module. Its import time is charged to `meter`."""
        module = call.origin.module
        package = module.partition(".")[0] if module else None
        parent = None
        # A library's own import can take ten seconds, so its modules share a parent that has done it.
        for name in dict.fromkeys([package, module]):
            above, parent = parent, self._find(call, name, parent, meter)
            parent.users += 1
            if name and not parent.task.done():
                meter.trace("waits for the import of %s", name)
            if above:
                self.release(above)
            try:
                await self._wait(parent, meter, on_slow)
            except BaseException:
                self.release(parent)
                raise
        assert parent is not None
        return parent

    def release(self, parent: Parent) -> None:
        parent.users -= 1
        if parent.retired and not parent.users:
            self._close(parent)

    def forget_failures(self) -> None:
        for key in [key for key, parent in self._parents.items() if parent.failure]:
            self._retire(key)

    def forget_code(self, digest: str) -> None:
        for key in [key for key, parent in self._parents.items() if parent.code == digest]:
            self._retire(key)

    async def _start_warm(self) -> ForkedProcess:
        env = {**os.environ, **WARM_ENV, "TILELANG_CACHE_DIR": str(self._scratch / "unused")}
        env.setdefault(
            "GLIBC_TUNABLES", "glibc.malloc.tcache_count=4096"
        )  # lowering is many small allocations
        python = ForkedProcess.start("tlpool.worker.forked", steps.Reply, self._children, self._scratch, env)
        try:
            started = await python.ask(None, "start-up", START_SECONDS)
        except BaseException as error:
            output = python.output.take()
            python.close()
            if isinstance(error, TaskFailure | TimeoutError):
                cause = str(error) or f"it took over {START_SECONDS} s"
                raise TaskFailure(
                    Status.FAILED, f"TileLang did not start: {cause}\n{output}".strip()
                ) from None
            raise
        assert isinstance(started, steps.Started)
        self.stub, self.unbuilt = started.stub, started.unbuilt
        return python

    def _find(self, call: Call, module: str | None, above: Parent | None, meter: Meter) -> Parent:
        origin = call.origin
        whole = module == origin.module and "." not in (module or "")
        key = framing.encode(
            (call.environment, origin.path, origin.code, module, origin.file if whole else None)
        )
        if key in self._parents and self._parents[key].is_stale(meter.timeout):
            self._retire(key)
        parent = self._parents.pop(key, None)
        if parent is None:
            for idle in [key for key, other in self._parents.items() if not other.users][:-SPARE_PARENTS]:
                self._retire(idle)
            parent = Parent(above, Meter(meter.cores, meter.node, meter.priority, math.inf), origin.code)
            step = steps.Import(module, origin, None, None)
            if above:
                above.users += 1
            else:
                step = steps.Import(module, origin, call.environment, self._code.get(origin.code or ""))
            parent.task = asyncio.create_task(self._import(parent, step))
        self._parents[key] = parent
        return parent

    async def _import(self, parent: Parent, step: steps.Import) -> None:
        try:
            source = parent.above.python if parent.above else await self.warm()
            assert source is not None
            async with parent.meter.on_core(Stage.FRONT) as slot, slot.phase("import"):
                parent.began = time.monotonic()
                parent.running.set()
                imported = await self._fork(parent, source, step)
                parent.files = imported.files
                if not imported.can_fork:
                    imported = await self._fork(parent, source, replace(step, for_each_job=True))
                    parent.meter.log += _THREADED.format(step.module)
            parent.asked = imported.asked
        except (TaskFailure, RetryableError) as failure:
            parent.failure = failure
        except OSError as error:
            parent.failure = RetryableError(str(error))
        finally:
            parent.running.set()

    async def _fork(self, parent: Parent, source: ForkedProcess, step: steps.Import) -> steps.Imported:
        if parent.python:
            parent.python.close()
        parent.python = await source.fork()
        try:
            imported = await parent.python.ask(step, "import", math.inf)
        finally:
            parent.meter.log = parent.python.output.take()
        assert isinstance(imported, steps.Imported)
        return imported

    async def _wait(self, parent: Parent, meter: Meter, on_slow: Callable[[], None]) -> None:
        parent.waiters += 1
        try:
            await parent.running.wait()
            if not parent.task.done():
                left = meter.remaining - (time.monotonic() - parent.began)
                slow = asyncio.get_running_loop().call_later(SLOW_IMPORT_SECONDS, on_slow)
                try:
                    await asyncio.wait([parent.task], timeout=max(left, 0))
                finally:
                    slow.cancel()
                if not parent.task.done():
                    if parent.stack is None and parent.python:
                        parent.stack = await parent.python.stack() or parent.stack
                    raise meter.expired("import", parent.stack or "")
                meter.charged += parent.meter.charged
        finally:
            parent.waiters -= 1
            if not parent.waiters and parent.task.cancel():  # the job with the longest deadline has given up
                parent.failure = (
                    meter.expired("import") if parent.stack else RetryableError("the import was stopped")
                )
                parent.note_files()
                if parent.python:
                    parent.python.close()
        while parent.meter.spans:  # shown once, with the first job
            meter.add(parent.meter.spans.pop())
            meter.log += parent.meter.log
        if isinstance(parent.failure, TaskFailure):
            if parent.failure.status is Status.TIMEOUT:
                raise meter.expired("import", parent.stack or "")
            raise TaskFailure(parent.failure.status, parent.failure.error)
        if parent.failure:
            raise RetryableError(*parent.failure.args)

    def _retire(self, key: bytes) -> None:
        parent = self._parents.pop(key)
        parent.retired = True
        if not parent.users:
            self._close(parent)

    def _close(self, parent: Parent) -> None:
        if parent.python:
            parent.python.close()
        if parent.above:
            self.release(parent.above)
