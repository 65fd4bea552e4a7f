"""Running a user's command inside a session, so that it behaves as if it had been run directly."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import psutil

from tlpool.core import debug_log
from tlpool.errors import SetupError
from tlpool.process import system, tree
from tlpool.process.session import Journal, Notice

_FORWARDED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_POLL_SECONDS = 0.1
_GRACE_SECONDS = 3


def run(command: Sequence[str], env: Mapping[str, str], journal: Journal, warn: Callable[[str], None]) -> int:
    """Returns the command's status, negative for a signal. A miss ends all its processes."""
    watched = {number for number in _FORWARDED if signal.getsignal(number) != signal.SIG_IGN}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*watched, signal.SIGCHLD})

    def prepare() -> None:
        system.die_with_parent()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    program = start(command, {**env, **journal.session.environment()}, prepare)
    with contextlib.closing(_SignalProbe(prepare)) as probe:
        while True:
            status = program.poll()
            for kind, text in journal.unread():
                if kind is Notice.WARNING:
                    warn(text)
            if status is not None:
                return status
            if journal.heard[Notice.MISS] or journal.heard[Notice.FATAL]:
                end_all(program)
            elif (sent := signal.sigtimedwait({*watched, signal.SIGCHLD}, _POLL_SECONDS)) and (
                sent.si_signo in watched and not (probe.was_hit() and os.getpgid(program.pid) == os.getpgrp())
            ):
                program.send_signal(sent.si_signo)


def start(
    command: Sequence[str], env: Mapping[str, str], prepare: Callable[[], None], **streams: Any
) -> subprocess.Popen[bytes]:
    debug_log.info("starting %s", command[0])  # its arguments may hold credentials
    try:
        return subprocess.Popen(
            command, env={**os.environ, **env}, close_fds=False, preexec_fn=prepare, **streams
        )
    except OSError as error:
        hint = f" Write `-- python {command[0]}`." if command[0].lower().endswith(".py") else ""
        raise SetupError(f"The command {command[0]} cannot be run: {error.strerror}.{hint}") from None


def exit_as(status: int) -> NoReturn:
    """End this process in the way that the command ended."""
    sys.stdout.flush()
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would replace the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)  # process 1 of a container survives its own signals


class _SignalProbe:
    """An idle process that dies of a signal to the whole group, such as Ctrl-C.

    The program has had such a signal already, and a second one would cut its clean-up short.
    """

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare = prepare
        self._process = self._start()

    def was_hit(self) -> bool:
        if self._process is None:
            return False
        try:
            self._process.wait(_POLL_SECONDS)
        except subprocess.TimeoutExpired:
            return False
        self.close()
        self._process = self._start()
        return True

    def close(self) -> None:
        if self._process:
            self._process.communicate()

    def _start(self) -> subprocess.Popen[bytes] | None:
        with contextlib.suppress(OSError):
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=self._prepare)
        return None


def end_all(program: subprocess.Popen[bytes]) -> None:
    family = [root := psutil.Process(program.pid), *root.children(recursive=True)]

    def alive() -> list[int]:
        program.poll()
        return [process.pid for process in family if process.is_running()]

    tree.end(alive, _GRACE_SECONDS)
    program.wait()
