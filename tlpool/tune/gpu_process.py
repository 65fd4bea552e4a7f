"""The GPU process: it takes steps from its supervisor until one goes wrong."""

import functools
import gc
import os
import select
from collections.abc import Callable
from types import ModuleType
from typing import Any

from tlpool.adapter import environment
from tlpool.adapter.user_code import module_state
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.core import measurement
from tlpool.core.messages import Call, Code, Heartbeat, Origin
from tlpool.process import fork_server
from tlpool.results import TrialStatus
from tlpool.worker import imports

PRELOAD = "TLPOOL_GPU_PRELOAD"  # whether the fork server imports TileLang for its forks
_IDLE_SECONDS = 1  # longer than a sweep waits for a kernel that is cached


class _Modules:
    """The user's modules, each imported once."""

    def __init__(self) -> None:
        self.code: dict[str | None, Code] = {}
        self._imported: dict[tuple[str | None, str | None], ModuleType] = {}
        self._prepared: set[Origin] = set()

    def of(self, call: Call) -> ModuleType | None:
        origin = call.origin
        os.environ.update(environment.portable(call.environment.env))
        if origin not in self._prepared:
            self._prepared.add(origin)
            imports.prepare(origin, self.code.get(origin.code))
        if origin.module and (origin.module, origin.file) not in self._imported:
            self._imported[origin.module, origin.file] = imports.load(origin.module, origin)
        module_state.restore(call.state, asked_the_device=False)
        return self._imported.get((origin.module, origin.file))


def _preload() -> Heartbeat:
    if os.environ.pop(PRELOAD):
        gc.disable()
        from tlpool.adapter.benchmark import measure

        gc.freeze()
        gc.enable()
        if not measure.can_fork():
            raise RuntimeError("An import has started the CUDA driver, which a fork cannot use.")
    return Heartbeat()


def _measure(server: fork_server.ForkServer, begin: measurement.Begin) -> None:
    bench, modules = None, _Modules()
    try:
        from tlpool.adapter.benchmark import measure

        fork_server.report_crashes()
        starting = measure.Bench(begin.context, server.folder, modules.of)
        server.answer(starting.card())
        bench = starting
        methods: dict[type, Callable[[Any], measurement.GpuReply]] = {
            measurement.OpenCase: bench.open,
            measurement.Load: bench.load,
            measurement.Launch: bench.run,
            measurement.Export: bench.export,
        }
        while True:
            if not select.select([server.channel], [], [], _IDLE_SECONDS)[0]:
                bench.rehearse()
            if isinstance(step := server.next_step(), measurement.OpenCase):
                modules.code.update({code.digest: code for code in step.code})
            server.answer(methods[type(step)](step))
    except BaseException as error:
        status = TrialStatus.FAILED if bench is None or bench.is_alive() else TrialStatus.CRASHED
        server.answer(measurement.Fault(status, explain(error)))


if __name__ == "__main__":
    _server = fork_server.ForkServer(measurement.GpuStep, explain)
    _server.main(_preload, functools.partial(_measure, _server))
