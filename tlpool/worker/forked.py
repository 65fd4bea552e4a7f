"""The warm parent's program, and that of every process forked from it. Each does one step."""

import contextlib
import functools
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

import msgspec

from tlpool.adapter import callbacks, context, environment, startup
from tlpool.adapter.speedups import heap, layout_cache, native
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.core.messages import JobEnvironment, KernelRequest, warn
from tlpool.process import system
from tlpool.process.fork_server import ForkServer
from tlpool.worker import imports, steps

if TYPE_CHECKING:
    from tlpool.adapter.capture import Captured


class Process(ForkServer):
    def __init__(self) -> None:
        super().__init__(steps.Step, explain)
        self._module: ModuleType | None = None
        self._context: JobEnvironment | None = None
        self._asked_at_import: tuple[KernelRequest, ...] = ()
        self._deferred: list[steps.Import] = []  # the imports that each job does for itself

    def take(self, step: steps.Step) -> None:
        if isinstance(step, steps.Import):
            self._import(step)
        elif isinstance(step, steps.RunJob):
            self._run_job(step)
        else:
            self._lower(step)

    def _enter(self, given: JobEnvironment) -> None:
        self._context = given
        enter(given, self.root)

    def _import(self, step: steps.Import) -> None:
        from tlpool.adapter import capture
        from tlpool.worker import subprocesses

        if step.context:
            self._enter(step.context)
            imports.prepare(step.origin, step.code)
        assert self._context is not None
        recorder, can_fork = capture.begin(), True
        if step.for_each_job or self._deferred:
            self._deferred.append(step)
        elif step.module:
            with subprocesses.collected(self._context, self.folder), imports.noting_reads(self.folder):
                self._module = imports.load(step.module, step.origin)
                can_fork = subprocesses.can_fork()
        check_answers()
        self._asked_at_import += tuple(msgspec.structs.replace(a, at_import=True) for a in recorder.asked)
        startup.settle()
        self.answer(steps.Imported(self._asked_at_import, imports.stamps, can_fork))
        self.serve()

    def _run_job(self, step: steps.RunJob) -> None:
        from tlpool.adapter import capture
        from tlpool.adapter.simulated_gpu import unsupported
        from tlpool.adapter.user_code import elaborate
        from tlpool.worker import subprocesses

        def lower_now(captured: capture.Captured) -> None:
            if captured.request.key == step.lower:
                self._finish(captured)

        at_import = capture.recorder.captured
        recorder = capture.begin()
        recorder.on_request = lower_now
        if step.lower in at_import and at_import[step.lower].request.callbacks == callbacks.registered():
            lower_now(at_import[step.lower])
        failure = None
        assert self._context is not None
        with subprocesses.collected(self._context, self.folder):
            try:
                for deferred in self._deferred:
                    self._module = imports.load(deferred.module or "", deferred.origin)
                    recorder.end_import()
                hint = elaborate.run(step.call, self._module)
                subprocesses.wait()
            except BaseException as error:
                failure = explain(error)
        failure = failure or unsupported.caught()
        if not failure and all(asked.at_import for asked in recorder.asked):
            failure = f"LookupError: The job asked TileLang for no kernel.{hint}"
        check_answers()
        if step.lower:
            raise RuntimeError(
                failure or "Run again under its callback, the job did not ask for this kernel."
            )
        parked = len(recorder.asked) == len(recorder.captured) == 1 and not callbacks.registered()
        self.answer(steps.JobEnded(tuple(recorder.asked), failure, parked))
        if parked:
            step_after = self.next_step()
            assert isinstance(step_after, steps.Lower)
            self._finish(recorder.captured[step_after.request.key])

    def _lower(self, step: steps.Lower) -> None:
        from tlpool.adapter.lowering import lower

        assert step.context is not None
        self._enter(step.context)
        self._finish(lower.restore(step.request))

    def _finish(self, captured: "Captured") -> NoReturn:
        """Lower and exit. This may be deep in the user's code, which must not catch what goes wrong."""
        from tlpool.adapter.lowering import lower

        try:
            heap.reserve()
            layout_cache.start()
            context.adopt(captured.request.context)
            with system.naming_killed_tools():
                plan = lower.lower(captured, self.folder / "cache")
            check_answers()
            self.answer(steps.Lowered(plan))
        except BaseException as error:
            self.fail(error)
        os._exit(0)


def enter(given: JobEnvironment, scratch: Path) -> None:
    """Take on a job's variables, folder and GPU type."""
    from tlpool.adapter.simulated_gpu import device, invented, simulation

    environment.adopt(given.env, (*given.unset, environment.CACHE_DIR))
    environment.watch_cache(given.env.get(environment.CACHE_DIR), private=str(scratch / "unused"))
    with contextlib.suppress(OSError):  # a node need not have that folder
        os.chdir(given.cwd or ".")
    invented.on_invented = _warn_of_invented
    simulation.install(given.profile)
    device.install(given.profile)


@functools.cache
def _warn_of_invented(what: str, file: str, line: int) -> None:
    warn(f"{file}:{line}: Values were invented for {what}. On a GPU the job may ask for other kernels.")


def check_answers() -> None:
    from tlpool.adapter.simulated_gpu import device

    if device.unanswered:
        raise device.Unanswered(device.unanswered[0])


if __name__ == "__main__":
    process = Process()
    process.main(lambda: steps.Started(startup.start(process.root), native.unbuilt), process.take)
