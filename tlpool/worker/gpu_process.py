"""The GPU process: it takes steps from its keeper until one goes wrong."""

import faulthandler
import os
import select
import signal
import socket
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

from tlpool import measuring
from tlpool.compiler import environment, module_state
from tlpool.compiler.failures import explain
from tlpool.messages import Call, Code, Origin
from tlpool.results import TrialStatus
from tlpool.worker import imports, wire

if TYPE_CHECKING:
    from tlpool.compiler.measure import Bench

_STEP = wire.Decoder(measuring.Step)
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
        from tlpool.compiler import measure

        # TVM's handler takes seconds over its backtrace, which would turn a crash into a timeout.
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        faulthandler.enable()
        while True:
            answer: measuring.Answer
            step = _STEP.decode(wire.receive(channel))
            if isinstance(step, measuring.Begin):
                starting = measure.Bench(step.context, scratch, modules.of)
                answer, bench = starting.card(), starting
            else:
                assert bench is not None
                answer = _take(step, bench, modules)
            channel.sendall(wire.frame(wire.encode(answer)))
            if not select.select([channel], [], [], _IDLE_SECONDS)[0]:
                bench.rehearse()
    except BaseException as error:
        status = TrialStatus.FAILED if bench is None or bench.is_alive() else TrialStatus.CRASHED
        channel.sendall(wire.frame(wire.encode(measuring.Fault(status, explain(error)))))
    os._exit(0)


def _take(
    step: measuring.Open | measuring.Load | measuring.Run | measuring.Export,
    bench: "Bench",
    modules: _Modules,
) -> measuring.Answer:
    match step:
        case measuring.Open():
            modules.code.update({code.digest: code for code in step.code})
            return bench.open(step)
        case measuring.Load():
            return bench.load(step)
        case measuring.Run():
            return bench.run(step)
        case measuring.Export():
            return bench.export(step)
