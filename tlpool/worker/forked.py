"""The warm parent's program, and that of every process forked from it.

Each does one step. A parent then forks on demand: the worker sends it the new child's descriptors,
and reads the child's process id and exit status from one of them.
"""

import contextlib
import faulthandler
import os
import select
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, NoReturn

import msgspec

from tlpool.adapter import callbacks, context, environment, startup
from tlpool.adapter.speedups import heap
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.core.messages import Context, KernelRequest
from tlpool.process import framing, system
from tlpool.worker import imports, steps

if TYPE_CHECKING:
    from tlpool.adapter.capture import Captured

_STEP = framing.Decoder(steps.Step)


class Process:
    def __init__(self, channel: socket.socket, scratch: Path) -> None:
        self._channel = channel
        self._root = self._scratch = scratch
        self._module: ModuleType | None = None
        self._context: Context | None = None
        self._asked_at_import: tuple[KernelRequest, ...] = ()
        self._deferred: list[steps.Import] = []  # the imports that each job does for itself

    def start(self) -> None:
        stub = startup.start(self._scratch)
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)  # TVM's handler takes seconds to print a backtrace
        faulthandler.enable()
        self._answer(steps.Started(stub))
        self._serve()

    def fail(self, error: BaseException) -> NoReturn:
        with contextlib.suppress(OSError):
            self._answer(steps.Failed(explain(error)))
        os._exit(1)

    def _serve(self) -> None:
        """Fork until the worker hangs up."""
        wakeup, alarm = socket.socketpair()
        alarm.setblocking(False)
        signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        children: dict[int, int] = {}
        events = select.poll()
        for source in (wakeup, self._channel):
            events.register(source, select.POLLIN)
        while True:
            ready = dict(events.poll())
            if wakeup.fileno() in ready:
                wakeup.recv(4096)
                _report_exits(children)
            if self._channel.fileno() not in ready:
                continue
            try:
                descriptors = socket.recv_fds(self._channel, 1, 3)[1]
            except ConnectionError:
                return
            if not descriptors:
                return
            channel, output, status = descriptors
            if pid := os.fork():
                with contextlib.suppress(OSError):  # so that the group exists before the worker knows the id
                    os.setpgid(pid, pid)
                _tell(status, pid)
                children[pid] = status
                os.close(channel)
                os.close(output)
                continue
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (
                status,
                *children.values(),
                wakeup.detach(),
                alarm.detach(),
                self._channel.detach(),
            ):
                os.close(inherited)
            self._be_child(channel, output)

    def _be_child(self, channel: int, output: int) -> NoReturn:
        self._channel = socket.socket(fileno=channel)
        try:
            self._channel.set_inheritable(False)
            system.die_with_parent()
            os.setpgid(0, 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            step = self._next_step()  # the worker makes this process's folder first
            self._scratch = self._root / str(os.getpid())
            os.environ["TMPDIR"] = tempfile.tempdir = str(self._scratch)
            if isinstance(step, steps.Import):
                self._import(step)
            elif isinstance(step, steps.RunJob):
                self._run_job(step)
            else:
                self._lower(step)
        except BaseException as error:
            self.fail(error)
        os._exit(0)

    def _enter(self, given: Context) -> None:
        from tlpool.adapter.simulated_gpu import device

        self._context = given
        environment.adopt(given.env, (*given.unset, environment.CACHE_DIR))
        environment.watch_cache(given.env.get(environment.CACHE_DIR), private=str(self._root / "unused"))
        with contextlib.suppress(OSError):  # a node need not have that folder
            os.chdir(given.cwd or ".")
        device.install(given.profile)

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
            with subprocesses.collected(self._context, self._scratch), imports.noting_reads(self._scratch):
                self._module = imports.load(step.module, step.origin)
                can_fork = subprocesses.can_fork()
        _check_answers()
        self._asked_at_import += tuple(msgspec.structs.replace(a, at_import=True) for a in recorder.asked)
        startup.settle()
        self._answer(steps.Imported(self._asked_at_import, imports.own_files(), can_fork))
        self._serve()

    def _run_job(self, step: steps.RunJob) -> None:
        from tlpool.adapter import capture
        from tlpool.adapter.simulated_gpu import stand_in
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
        with subprocesses.collected(self._context, self._scratch), stand_in.MetaErrors():
            try:
                for deferred in self._deferred:
                    self._module = imports.load(deferred.module or "", deferred.origin)
                    recorder.end_import()
                hint = elaborate.run(step.call, self._module)
                subprocesses.wait()
            except BaseException as error:
                failure = explain(error)
        failure = failure or stand_in.caught()
        if not failure and all(asked.at_import for asked in recorder.asked):
            failure = f"LookupError: The job asked TileLang for no kernel.{hint}"
        _check_answers()
        if step.lower:
            raise RuntimeError(
                failure or "Run again under its callback, the job did not ask for this kernel."
            )
        parked = len(recorder.asked) == len(recorder.captured) == 1 and not callbacks.registered()
        self._answer(steps.JobEnded(tuple(recorder.asked), failure, parked))
        if parked:
            step_after = self._next_step()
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
            context.adopt(captured.request.context)
            with system.naming_killed_tools():
                plan = lower.lower(captured, self._scratch / "cache")
            _check_answers()
            self._answer(steps.Lowered(plan))
        except BaseException as error:
            self.fail(error)
        os._exit(0)

    def _next_step(self) -> steps.Step:
        step: steps.Step = _STEP.decode(framing.receive(self._channel))
        return step

    def _answer(self, answer: steps.Reply) -> None:
        self._channel.sendall(framing.frame(framing.encode(answer)))


def _check_answers() -> None:
    from tlpool.adapter.simulated_gpu import device

    if device.unanswered:
        raise device.Unanswered(device.unanswered[0])


def _report_exits(children: dict[int, int]) -> None:
    for pid in list(children):  # not waitpid(-1): the user's module may have children of its own
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _tell(children[pid], os.waitstatus_to_exitcode(status))
            os.close(children.pop(pid))


def _tell(descriptor: int, number: int) -> None:
    with contextlib.suppress(OSError):  # the worker has stopped listening
        os.write(descriptor, b"%d\n" % number)


def main() -> None:
    channel, scratch = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    channel.set_inheritable(False)
    del sys.argv[1:]
    faulthandler.register(signal.SIGUSR1)  # how the worker asks for the stack, even of a hang in C
    process = Process(channel, scratch)
    try:
        process.start()
    except BaseException as error:
        if not isinstance(error, BrokenPipeError):
            process.fail(error)
    # The worker hangs up on a warm parent only by dying, and its owner may have died with it.
    system.kill_remains(scratch, os.getsid(0))
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
