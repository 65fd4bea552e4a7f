"""Joining a program's process to the sessions that watch it, once the program imports TileLang."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tlpool.adapter.releases import versions
from tlpool.core.gpus import Profile
from tlpool.errors import SetupError
from tlpool.process import session
from tlpool.process.session import Notice, Session

_STOP_SECONDS = 30

sessions: list[Session] = []
_inherited: list[Session] = []
_importing: list[str] = []
_torch_answers = contextlib.ExitStack()


@functools.cache
def inherit(variable: str) -> None:
    """Take part in the sessions that the process was started in."""
    _inherited.extend(session.decode(variable))
    sessions.extend(_inherited)


@contextlib.contextmanager
def joined(own: Session, finder: Any) -> Iterator[None]:
    sessions.append(own)
    sys.meta_path.insert(0, finder)
    try:
        if "tilelang" in sys.modules:
            _hook()
            from tlpool.intercept import policies

            policies.ask_again()
        yield
    finally:
        sys.meta_path.remove(finder)
        sessions.remove(own)


def importing(name: str, execute: Callable[[], None]) -> None:
    """Import torch, TVM's FFI or TileLang. The last two choose native code by what torch really sees."""
    _torch_answers.close()
    _importing.append(name)
    try:
        execute()
    finally:
        _importing.pop()
    if _importing:
        return
    if "tilelang" in sys.modules:
        try:
            _hook()
        except SetupError as error:
            if _inherited:
                stop(Notice.FATAL, str(error))
            raise
    elif (gpu := simulated()) and "torch" in sys.modules:
        from tlpool.adapter.simulated_gpu import device

        device.on_refusal = _refused
        _torch_answers.callback(device.answer_torch(gpu))


def simulated() -> Profile | None:
    return next((each.profile for each in sessions if each.profile), None)


def tell(kind: Notice, text: str) -> None:
    for each in sessions:
        each.tell(kind, text)


def stop(kind: Notice, text: str) -> NoReturn:
    """End the program. An exception would not: autotuners and servers catch them all."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if any([each.tell(kind, text) for each in _inherited]):  # noqa: C419  (tell every one)
        time.sleep(_STOP_SECONDS)  # the launcher finds the program's other processes through this one
    else:
        os.write(2, f"tlpool: {text}\n".encode(errors="backslashreplace"))
    os._exit(1)


def _refused(question: str) -> None:
    tell(Notice.ERROR, question)


@functools.cache
def _hook() -> None:
    versions.require_hooks()
    from tlpool.adapter.simulated_gpu import device
    from tlpool.intercept import policies

    device.on_refusal = _refused
    policies.install(simulated())
