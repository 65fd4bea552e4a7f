"""The supervisor of one GPU's process. It never touches the GPU, so no kernel can hang or poison it.

It imports TileLang once and forks each GPU process, keeps that process's deadlines from outside,
and leaves nothing when its owner hangs up or dies.
"""

import contextlib
import gc
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path
from typing import NoReturn

import psutil

from tlpool.core import measurement
from tlpool.core.measurement import Fault
from tlpool.core.messages import Heartbeat
from tlpool.process import framing, system
from tlpool.results import TrialStatus
from tlpool.tune import gpu_process

_COMMAND = framing.Decoder(measurement.GpuCommand)
_ANSWER = framing.Decoder(measurement.GpuReply)
_TICK_SECONDS = 0.5
_KEPT_OUTPUT = 4000
_COLD = "cold"  # the argument under which each GPU process does its own importing


class _Owner:
    def __init__(self, channel: socket.socket) -> None:
        self.channel = channel
        self._pid = os.getppid()

    def tell(self, answer: measurement.GpuReply) -> None:
        self.channel.sendall(framing.frame(framing.encode(answer)))

    def wait(self, seconds: float, *sources: int) -> list[int]:
        """The sources that can be read. Raises EOFError if the owner is gone."""
        events = select.poll()
        events.register(self.channel, select.POLLRDHUP)
        for source in sources:
            events.register(source, select.POLLIN | select.POLLRDHUP)
        ready = dict(events.poll(seconds * 1000))
        # The channel may outlive the owner, in a process that the owner forked.
        if ready.get(self.channel.fileno(), 0) & ~select.POLLIN or os.getppid() != self._pid:
            raise EOFError
        return list(ready)


class _Child:
    def __init__(self, owner: _Owner, scratch: Path) -> None:
        self._owner = owner
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._channel, theirs = socket.socketpair()
        self._output, output_end = os.pipe()
        self._printed = b""
        with warnings.catch_warnings(action="ignore"):  # of idle threads that libraries start at import
            self._pid = os.fork()
        if not self._pid:
            try:
                system.die_with_parent()
                owner.channel.close()
                os.dup2(output_end, 1)
                os.dup2(output_end, 2)
                os.environ["TMPDIR"] = tempfile.tempdir = str(self._folder)
                gpu_process.serve(theirs, self._folder)
            finally:
                os._exit(1)
        theirs.close()
        self._output_end = output_end  # kept open, so that the pipe never reads as ended

    def ask(self, command: measurement.GpuCommand) -> measurement.GpuReply:
        self._printed = b""
        with contextlib.suppress(OSError):
            self._channel.sendall(framing.frame(framing.encode(command.step)))
        beat = started = time.monotonic()
        while (left := started + command.timeout - time.monotonic()) > 0:
            ready = self._owner.wait(min(left, _TICK_SECONDS), self._channel.fileno(), self._output)
            if self._output in ready:
                self._printed = (self._printed + os.read(self._output, 1 << 20))[-_KEPT_OUTPUT:]
            elif self._channel.fileno() in ready:
                with contextlib.suppress(EOFError):
                    answer: measurement.GpuReply = _ANSWER.decode(framing.receive(self._channel))
                    return answer
                time.sleep(0.01)  # it is on its way out
            if self._output not in ready and (end := self._ending()):
                printed = self._printed.decode(errors="replace").partition("Extension modules:")[0]
                return Fault(TrialStatus.CRASHED, f"The GPU process {end}.\n{printed}".strip())
            if time.monotonic() - beat > _TICK_SECONDS:
                beat = time.monotonic()
                self._owner.tell(Heartbeat())
        return Fault(TrialStatus.TIMEOUT, f"The deadline of {command.timeout:g} s passed in the GPU process.")

    def close(self) -> None:
        _kill_descendants()
        self._channel.close()
        os.close(self._output)
        os.close(self._output_end)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _ending(self) -> str | None:
        ended, status = os.waitpid(self._pid, os.WNOHANG)
        if not ended:
            return None
        code = os.waitstatus_to_exitcode(status)
        return f"exited with status {code}" if code >= 0 else f"was killed: {signal.strsignal(-code)}"


def _kill_descendants() -> None:
    """Returns once they are gone, and the GPU is therefore free."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                system.kill(process.pid)
            os.wait()


def _import_tilelang(owner: _Owner, scratch: Path) -> bool:
    """Returns whether a fork of this process can still use the GPU."""
    done = threading.Event()

    def keep_in_touch() -> None:
        try:
            while not done.wait(0.1):
                owner.wait(0)
                owner.tell(Heartbeat())
        except (EOFError, OSError):
            _leave(scratch)

    thread = threading.Thread(target=keep_in_touch)
    thread.start()
    gc.disable()
    try:
        from tlpool.adapter.benchmark import measure

        return measure.can_fork()
    except Exception:
        return False  # the GPU process meets the same error, and reports it
    finally:
        gc.freeze()
        gc.enable()
        done.set()
        thread.join()


def _serve(owner: _Owner, scratch: Path) -> NoReturn:
    child = None
    while True:
        if not owner.wait(_TICK_SECONDS, owner.channel.fileno()):
            continue
        command = _COMMAND.decode(framing.receive(owner.channel))
        if isinstance(command.step, measurement.Begin):
            if child:
                child.close()
            child = _Child(owner, scratch)
        assert child is not None
        answer = child.ask(command)
        if isinstance(answer, Fault):
            child.close()
            child = None
        owner.tell(answer)


def _leave(scratch: Path) -> NoReturn:
    _kill_descendants()
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> None:
    arguments = sys.argv[1:]
    del sys.argv[1:]
    owner, scratch = _Owner(socket.socket(fileno=int(arguments[0]))), Path(arguments[1])
    system.reset_signals()
    system.adopt_orphans()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ.update(
        CUDA_VISIBLE_DEVICES=arguments[2],
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # otherwise importing TileLang starts the CUDA driver
        TILELANG_CACHE_DIR=str(scratch / "cache"),  # for what the user's module or reference compiles
        TILELANG_DISABLE_CACHE="0",
    )
    with system.owning(scratch):
        try:
            if _COLD in arguments[3:] or _import_tilelang(owner, scratch):
                owner.channel.set_inheritable(False)
                _serve(owner, scratch)
            os.execv(sys.executable, [*sys.orig_argv, _COLD])
        except (EOFError, ConnectionError):
            _leave(scratch)
        finally:
            _kill_descendants()  # the owner takes a removed scratch folder to mean that this is done


if __name__ == "__main__":
    main()
