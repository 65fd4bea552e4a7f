"""The GPU process: it takes steps from its supervisor until one goes wrong."""

import faulthandler
import os
import select
import signal
import socket
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from tlpool.adapter import environment
from tlpool.adapter.user_code import module_state
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.core import measurement
from tlpool.core.messages import Call, Code, Origin
from tlpool.process import framing
from tlpool.results import TrialStatus
from tlpool.worker import imports

if TYPE_CHECKING:
    from tlpool.adapter.benchmark.measure import Bench

_STEP = framing.Decoder(measurement.GpuStep)
_IDLE_SECONDS = 1  # longer than a sweep waits for a kernel that is cached


class _Modules:
    """The user's modules, each imported once."""

    def __init__(self) -> None:
        self.code: dict[str | None, Code] = {}
        self._imported: dict[tuple[str | None, str | None], ModuleType] = {}
        self._prepared: set[Origin] = set()

    def of(self, call: Call) -> ModuleType | None:
        origin = call.origin
        os.environ.update(environment.portable(call.context.env))
        if origin not in self._prepared:
            self._prepared.add(origin)
            imports.prepare(origin, self.code.get(origin.code))
        if origin.module and (origin.module, origin.file) not in self._imported:
            self._imported[origin.module, origin.file] = imports.load(origin.module, origin)
        module_state.restore(call.state, asked_the_device=False)
        return self._imported.get((origin.module, origin.file))


def serve(channel: socket.socket, scratch: Path) -> NoReturn:
    bench: Bench | None = None
    modules = _Modules()
    try:
        from tlpool.adapter.benchmark import measure

        # TVM's handler takes seconds over its backtrace, which would turn a crash into a timeout.
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        faulthandler.enable()
        while True:
            answer: measurement.GpuReply
            step = _STEP.decode(framing.receive(channel))
            if isinstance(step, measurement.Begin):
                starting = measure.Bench(step.context, scratch, modules.of)
                answer, bench = starting.card(), starting
            else:
                assert bench is not None
                answer = _take(step, bench, modules)
            channel.sendall(framing.frame(framing.encode(answer)))
            if not select.select([channel], [], [], _IDLE_SECONDS)[0]:
                bench.rehearse()
    except BaseException as error:
        status = TrialStatus.FAILED if bench is None or bench.is_alive() else TrialStatus.CRASHED
        channel.sendall(framing.frame(framing.encode(measurement.Fault(status, explain(error)))))
    os._exit(0)


def _take(
    step: measurement.OpenCase | measurement.Load | measurement.Launch | measurement.Export,
    bench: "Bench",
    modules: _Modules,
) -> measurement.GpuReply:
    match step:
        case measurement.OpenCase():
            modules.code.update({code.digest: code for code in step.code})
            return bench.open(step)
        case measurement.Load():
            return bench.load(step)
        case measurement.Launch():
            return bench.run(step)
        case measurement.Export():
            return bench.export(step)
