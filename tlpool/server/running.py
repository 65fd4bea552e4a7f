"""The servers that are running. They are found by their command lines, so even a frozen one is."""

import contextlib
import functools
import json
import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

from tlpool.core import debug_log
from tlpool.errors import SetupError
from tlpool.process import tree
from tlpool.server import connection, folder, identity

_GRACE_SECONDS = 5
_log_once = functools.lru_cache(1)(debug_log.info)


@dataclass(frozen=True)
class RunningServer:
    process: psutil.Process
    socket: Path
    described: dict[str, str | None]  # its identity, which is another version's if it is

    def family(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def memory(self) -> int:
        """With pages that forks share counted once."""
        total = 0
        for process in self.family():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        return total

    def stop(self) -> None:
        family = self.family()
        tree.end(lambda: _alive([self.process]), _GRACE_SECONDS)
        deadline = time.monotonic() + _GRACE_SECONDS  # a worker whose owner is gone ends by itself
        while _alive(family) and time.monotonic() < deadline:
            time.sleep(0.05)


def servers() -> list[RunningServer]:
    found, home = [], os.path.realpath(folder.path())
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, ValueError):
            _, _, _, program, socket, described, *_ = process.cmdline()
            is_ours = program == connection.PROGRAM and process.uids().real == os.getuid()
            if is_ours and os.path.realpath(os.path.dirname(socket)) == home:
                found.append(RunningServer(process, Path(socket), json.loads(described)))
    return found


def log_state(address: str | None) -> None:
    """Before connecting. Whatever is wrong, the connection reports it."""
    if debug_log.is_on(logging.INFO):
        with contextlib.suppress(OSError, SetupError):
            name, home = identity.current(address).socket_name, folder.path()
            found = next((each for each in servers() if each.socket.name == name), None)
            state = f"found as process {found.process.pid}" if found else "started, since none was found"
            _log_once("server %s is %s. Its log is %s", name, state, home / folder.LOG)


def _alive(processes: list[psutil.Process]) -> list[int]:
    found = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process.pid)
    return found
