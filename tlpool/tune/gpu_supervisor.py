"""The supervisor of one GPU's process. It never touches the GPU, so no kernel can hang or poison it.

Each GPU process is a fork of a server that has imported TileLang, so replacing one is quick.
"""

import asyncio
import os
import sys

from tlpool.core import measurement
from tlpool.core.messages import Heartbeat
from tlpool.core.retry import RetryableError
from tlpool.process import framing, limits, session
from tlpool.process.children import ForkedProcess, TaskFailure
from tlpool.process.fork_server import START_SECONDS
from tlpool.process.supervisor import Supervisor, main
from tlpool.results import TrialStatus
from tlpool.tune import gpu_process

_COMMAND = framing.Decoder(measurement.GpuCommand)
_KEPT_OUTPUT = 4000


class GpuSupervisor:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._server: ForkedProcess | None = None
        self._child: ForkedProcess | None = None

    async def serve(self) -> None:
        while True:
            work = asyncio.create_task(self._do(_COMMAND.decode(await self._supervisor.receive())))
            while not (await asyncio.wait([work], timeout=0.5))[0]:
                self._supervisor.tell(Heartbeat())
            self._supervisor.tell(work.result())

    async def _do(self, command: measurement.GpuCommand) -> measurement.GpuReply:
        if isinstance(command.step, measurement.Begin):
            await self._end_child()
            if not (self._server and self._server.alive):
                self._server = await self._start_server()
            self._child = await self._server.fork()
        assert self._child is not None
        reply: measurement.GpuReply
        try:
            reply = await self._child.ask(command.step, "measure", command.timeout)
        except TimeoutError:
            reply = measurement.Fault(
                TrialStatus.TIMEOUT, f"The deadline of {command.timeout:g} s passed in the GPU process."
            )
        except (TaskFailure, RetryableError) as error:
            cause = error.error if isinstance(error, TaskFailure) else f"The GPU process was lost: {error}."
            printed = self._child.output.take()[-_KEPT_OUTPUT:]
            reply = measurement.Fault(TrialStatus.CRASHED, f"{cause}\n{printed}".strip())
        self._child.output.take()
        if isinstance(reply, measurement.Fault):
            await self._end_child()
        return reply

    async def _start_server(self, preload: bool = True) -> ForkedProcess:
        children, scratch = self._supervisor.children, self._supervisor.scratch
        env = os.environ | {
            "CUDA_VISIBLE_DEVICES": sys.argv[3],
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # otherwise importing TileLang starts the CUDA driver
            "TILELANG_CACHE_DIR": str(scratch / "cache"),  # for what the user's module or reference compiles
            "TILELANG_DISABLE_CACHE": "0",
            gpu_process.PRELOAD: "1" * preload,
        }
        env.pop(
            session.VARIABLE, None
        )  # under `run --trials`, a reference must not start a search of its own
        server = ForkedProcess.start(gpu_process.__name__, measurement.GpuReply, children, scratch, env)
        try:
            await server.ask(None, "start-up", START_SECONDS)
        except TaskFailure:
            server.close()
            if not preload:
                raise
            return await self._start_server(preload=False)  # each fork then imports, and reports any error
        return server

    async def _end_child(self) -> None:
        """Returns once it is gone, and so has left the GPU."""
        if child := self._child:
            self._child = None
            child.close()
            if not (await asyncio.wait([child.exited], timeout=limits.silence_seconds()))[0]:
                raise RetryableError("the GPU process does not end")
            self._supervisor.children.kill_orphans()


if __name__ == "__main__":
    main(lambda supervisor: GpuSupervisor(supervisor).serve())
