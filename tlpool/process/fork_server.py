"""The inside of a fork server, and of each process that it forks.

The supervisor sends a server the new child's descriptors, and reads the child's process id and exit status
from one of them. A child takes steps on a channel of its own, and may become a server itself.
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
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from tlpool.core.messages import Message
from tlpool.process import framing, system, tree

START_SECONDS = 600  # a first import from a network file system can take minutes


class Failed(Message, frozen=True):
    """The step raised, and its process ends."""

    error: str


class ForkServer:
    def __init__(self, steps: Any, explain: Callable[[BaseException], str]) -> None:
        self.channel = socket.socket(fileno=int(sys.argv[1]))
        self.channel.set_inheritable(False)
        self.root = self.folder = Path(sys.argv[2])  # the supervisor's scratch, and this process's own
        self._steps, self._explain = framing.Decoder(steps), explain
        del sys.argv[1:]

    def main(self, start: Callable[[], object], child: Callable[[Any], None]) -> NoReturn:
        """Answers with what `start` returns. Each fork then passes its first step to `child`."""
        self._child = child
        faulthandler.register(signal.SIGUSR1)  # how the supervisor asks for the stack, even of a hang in C
        try:
            started = start()
            report_crashes()
            self.answer(started)
            self.serve()
        except BaseException as error:
            if not isinstance(error, BrokenPipeError):
                self.fail(error)
        # A supervisor hangs up on its first server only by dying, and its owner may have died with it.
        tree.end(lambda: tree.remains(self.root, os.getsid(0)))
        shutil.rmtree(self.root, ignore_errors=True)
        os._exit(0)

    def next_step(self) -> Any:
        return self._steps.decode(framing.receive(self.channel))

    def answer(self, reply: object) -> None:
        self.channel.sendall(framing.frame(framing.encode(reply)))

    def fail(self, error: BaseException) -> NoReturn:
        with contextlib.suppress(OSError):
            self.answer(Failed(self._explain(error)))
        os._exit(1)

    def serve(self) -> None:
        """Fork until the supervisor hangs up."""
        wakeup, alarm = socket.socketpair()
        alarm.setblocking(False)
        signal.set_wakeup_fd(alarm.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        children: dict[int, int] = {}
        events = select.poll()
        for source in (wakeup, self.channel):
            events.register(source, select.POLLIN)
        while True:
            ready = dict(events.poll())
            if wakeup.fileno() in ready:
                wakeup.recv(4096)
                _report_exits(children)
            if self.channel.fileno() not in ready:
                continue
            try:
                descriptors = socket.recv_fds(self.channel, 1, 3)[1]
            except ConnectionError:
                return
            if not descriptors:
                return
            channel, output, status = descriptors
            if pid := os.fork():
                with contextlib.suppress(OSError):  # the group must exist before the supervisor knows its id
                    os.setpgid(pid, pid)
                _tell(status, pid)
                children[pid] = status
                os.close(channel)
                os.close(output)
                continue
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            sockets = (each.detach() for each in (wakeup, alarm, self.channel))
            for inherited in (status, *children.values(), *sockets):
                os.close(inherited)
            self._be_child(channel, output)

    def _be_child(self, channel: int, output: int) -> NoReturn:
        self.channel = socket.socket(fileno=channel)
        try:
            self.channel.set_inheritable(False)
            system.die_with_parent()
            os.setpgid(0, 0)
            os.dup2(output, 1)
            os.dup2(output, 2)
            os.close(output)
            step = self.next_step()  # the supervisor makes this process's folder first
            self.folder = self.root / str(os.getpid())
            os.environ["TMPDIR"] = tempfile.tempdir = str(self.folder)
            self._child(step)
        except BaseException as error:
            self.fail(error)
        os._exit(0)


def report_crashes() -> None:
    """After importing TVM, whose own handler takes seconds and would turn a crash into a timeout."""
    faulthandler.disable()
    signal.signal(signal.SIGSEGV, signal.SIG_DFL)
    faulthandler.enable()


def _report_exits(children: dict[int, int]) -> None:
    for pid in list(children):  # not waitpid(-1): the user's module may have children of its own
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            _tell(children[pid], os.waitstatus_to_exitcode(status))
            os.close(children.pop(pid))


def _tell(descriptor: int, number: int) -> None:
    with contextlib.suppress(OSError):  # the supervisor has stopped listening
        os.write(descriptor, b"%d\n" % number)
