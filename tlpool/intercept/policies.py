"""Hooks in a user's program that see each kernel it asks TileLang for, to record or to check it.

They sit where TileLang makes a key, which it does once for each kernel and never for a launch.
"""

import contextlib
import functools
import gc
import json
import sys
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import tilelang
import torch
from tilelang.autotuner.tuner import AutoTuner
from tilelang.jit import JITImpl

from tlpool.adapter import callbacks, capture, environment, keys
from tlpool.adapter.environment import BUILD_SETTINGS
from tlpool.adapter.releases import versions
from tlpool.adapter.simulated_gpu import device, fake_ops, stand_in
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.cache.lookup import Lookup
from tlpool.cache.store import Cache, roots_from
from tlpool.core import gpus, recording
from tlpool.core.gpus import Profile
from tlpool.core.request import Request
from tlpool.intercept import attach
from tlpool.process.session import Notice, Session

_tuner: ContextVar[str | None] = ContextVar("tuner", default=None)
_writers: dict[str, recording.RecordingWriter] = {}  # by journal


def install(simulated: Profile | None) -> None:
    callbacks.remember_stock()
    _wrap(tilelang.JITKernel, "_compile_and_create_adapter", _compile)
    if simulated:
        device.install(simulated)
        capture.install()
        capture.begin().on_request = _on_captured
        fake_ops.on_fake_path = functools.partial(attach.tell, Notice.WARNING)
        stand_in.on_error = _stand_in_failed
        stand_in.MetaErrors().__enter__()
        return
    keys.listen(_on_key)
    _wrap(AutoTuner, "_ensure_jit_functions", _mark_configs)
    _wrap(AutoTuner, "_load_result_from_disk", _load_tuned)
    _wrap(sys.modules[AutoTuner.__module__], "compile_grouped_unit_tvm_ffi", _compile_grouped)


def ask_again() -> None:
    """Empty each jit function's own memory, or a kernel from before the session would go unseen."""
    if tilelang.is_cache_enabled():
        frozen = gc.get_freeze_count()
        gc.unfreeze()  # servers freeze their objects after start-up, which hides them from this search
        jits = [thing for thing in gc.get_referrers(JITImpl) if type(thing) is JITImpl]
        if frozen:
            gc.freeze()
        for jit in jits:
            jit._kernel_cache.clear()
            jit._call_form_cache.clear()


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *args, **kwargs: hook(stock, *args, **kwargs)))


def _recordings() -> list[Session]:
    return [each for each in attach.sessions if each.output]


def _checking() -> bool:
    return any(each.output is None for each in attach.sessions)


def _on_captured(captured: capture.Captured) -> None:
    if not device.unanswered:  # after that the program is guessing, and the session has failed
        _see(lambda: captured.request, capture.tuner_name())


def _stand_in_failed(error: str) -> None:
    attach.tell(Notice.ERROR, f"The program met an error that it would not meet on a GPU. {error}")


def _on_key(key: str, inputs: dict[str, Any]) -> None:
    if attach.sessions:
        _see(lambda: keys.to_request(key, inputs), _tuner.get())


def _see(make_request: Callable[[], Request], tuner: str | None, check: bool = True) -> None:
    try:
        request = make_request()
        for each in _recordings():
            assert each.output is not None
            writer = _writers.setdefault(each.journal, recording.RecordingWriter(Path(each.output)))
            environment.watch_cache(each.settings.get(environment.CACHE_DIR))
            settings, cache_dir = environment.forwarded(), environment.moved_cache()
            own = [name for name in BUILD_SETTINGS if settings.get(name) != each.settings.get(name)]
            writer.add(
                recording.RecordedKernel(request, _gpu_of(request), settings, tuner, cache_dir, tuple(own))
            )
        if check and _checking():
            cache = Cache(roots_from(tilelang.env.TILELANG_CACHE_DIR))
            if (finding := Lookup(cache).of(request)).status != "hit":
                attach.stop(Notice.MISS, finding.describe(str(request)))
        attach.tell(Notice.ASKED, request.key)
    except Exception as error:  # the program must not suffer for it
        attach.tell(Notice.ERROR, f"A kernel could not be noted: {explain(error)}")


def _gpu_of(request: Request) -> Profile:
    """The card's type if the kernel is for it, else the kernel's bare architecture."""
    card = attach.simulated()
    if card is None and torch.cuda.is_initialized():  # asking sooner would spoil the program's forks
        card = gpus.find(torch.cuda.get_device_name())
    if card and card.arch == request.arch:
        return card
    if json.loads(request.target)["kind"] in ("c", "llvm"):
        return gpus.resolve("cpu")
    return gpus.exact(request.arch)


def _compile(stock: Callable[..., Any], kernel: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    """Under a check or a profile, only a compile that no key announced gets this far."""
    disabled = not tilelang.is_cache_enabled()
    cause = "TileLang's cache is turned off" if disabled else "it bypasses TileLang's cache"
    text = f"The program compiles {func.attrs['global_symbol']} on every run, since {cause}."
    if _checking() or attach.simulated():
        attach.stop(Notice.MISS if _checking() else Notice.FATAL, text)
    if disabled:
        attach.tell(Notice.ERROR, text)
    return stock(kernel, func, *args, **kwargs)


def _mark_configs(stock: Callable[..., Any], tuner: Any) -> Any:
    compile_config, elaborate = stock(tuner)
    name = uuid.uuid4().hex

    def marked(**config: Any) -> Any:
        token = _tuner.set(name)
        try:
            return compile_config(**config)
        finally:
            _tuner.reset(token)

    return marked, elaborate


def _load_tuned(stock: Callable[..., Any], tuner: Any, key: str) -> Any:
    """A saved winner hides the configs, and a machine without it will ask for every one."""
    result = stock(tuner, key)
    if result is not None:
        attach.tell(Notice.ASKED, key)
        if _recordings():
            compile_config, _ = tuner._ensure_jit_functions()
            name = uuid.uuid4().hex
            for config in tuner.configs:
                _note_config(functools.partial(compile_config, **versions.config_keywords(config)), name)
    return result


def _compile_grouped(
    stock: Callable[..., Any], unit_items: Any, compile_args: Any, elaborate_func: Any
) -> Any:
    text = "The autotuner's grouped compile bypasses TileLang's cache. Turn it off to use prebuilt kernels."
    if _checking():
        attach.stop(Notice.MISS, text)
    attach.tell(Notice.WARNING, text)

    def compile_config(config: dict[str, Any]) -> None:
        compile_args.compile_program(elaborate_func(**config))

    name = uuid.uuid4().hex
    for _, config in unit_items if _recordings() else ():
        _note_config(functools.partial(compile_config, config), name)
    return stock(unit_items=unit_items, compile_args=compile_args, elaborate_func=elaborate_func)


def _note_config(compile_config: Callable[[], object], tuner: str) -> None:
    with contextlib.suppress(Exception):  # the autotuner, too, passes over a config that raises
        if tilelang.is_cache_enabled() and (keyed := keys.probe(compile_config)):
            _see(lambda: keys.to_request(*keyed), tuner, check=False)
