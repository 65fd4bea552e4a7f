"""Joining a program's process to the sessions that watch it, once the program imports TileLang."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tlpool.adapter import upstream
from tlpool.adapter.simulated_gpu import hiding
from tlpool.core import debug_log
from tlpool.core.gpus import Profile
from tlpool.errors import SetupError
from tlpool.intercept import policies
from tlpool.process import session
from tlpool.server import connection

_importing: list[str] = []
_torch_answers = contextlib.ExitStack()


@functools.cache
def inherit(variable: str) -> None:
    """Take part in the sessions that the process was started in."""
    with contextlib.suppress(SetupError):  # the launcher has checked it, unless the program has changed it
        debug_log.start()
    policies.inherited.extend(session.decode(variable))
    policies.sessions[:0] = policies.inherited  # they are around any that the process has begun


@contextlib.contextmanager
def joined(own: session.Session, finder: Any) -> Iterator[None]:
    policies.sessions.append(own)
    sys.meta_path.insert(0, finder)
    try:
        if own.live:
            _after_import()
        if "tilelang" in sys.modules and not own.is_optional:
            _hook().ask_again()
        yield
    finally:
        sys.meta_path.remove(finder)
        policies.sessions.remove(own)


def importing(name: str, execute: Callable[[], None]) -> None:
    """Import a GPU library. TileLang and its FFI choose native code by what torch really sees."""
    if name == "_pytest.config":
        execute()
        vars(sys.modules[name])["default_plugins"] += ("tlpool.intercept.testing.simulated",)
        return
    if gpu := policies.simulated():
        hiding.install()
    if name == "tilelang" and (live := policies.options()) and policies.is_building():
        connection.start_early(live.address)  # the launcher has not, if it is of another environment
    _torch_answers.close()
    _importing.append(name)
    try:
        execute()
        if gpu and len(_importing) == 1:
            with contextlib.suppress(ModuleNotFoundError):  # a program may ask Triton or NVML before torch
                importlib.import_module("torch")
    finally:
        _importing.pop()
    if _importing:
        return
    if gpu and "torch" in sys.modules:
        _simulate(gpu)
    _after_import()


def _after_import() -> None:
    gpu = policies.answering()
    if "tilelang" in sys.modules:
        try:
            hook = _hook()
            if gpu and policies.options():
                hook.answer_as(gpu)
        except SetupError as error:
            if policies.sessions and all(each.is_optional for each in policies.sessions):
                return policies.warn(f"{error} The program compiles by itself.")
            if policies.inherited:
                policies.stop(session.Notice.FATAL, str(error))
            raise
    elif gpu and "torch" in sys.modules:
        from tlpool.adapter.simulated_gpu import device

        _torch_answers.callback(device.answer_torch(gpu))


def _simulate(gpu: Profile) -> None:
    from tlpool.adapter.simulated_gpu import device, simulation
    from tlpool.intercept import progress

    device.on_refusal = functools.partial(policies.tell, session.Notice.ERROR)
    device.is_rehearsal = policies.is_rehearsal()
    simulation.install(gpu)
    progress.install()


@functools.cache
def _hook() -> Any:
    upstream.require()
    from tlpool.adapter import hook

    hook.install(policies, policies.simulated())
    return hook
