"""The hook in a user's program: it sees each kernel that is asked of TileLang, and calls a policy.

It sits where TileLang makes a key, which it does once for each kernel and never for a launch.
"""

import contextlib
import functools
import gc
import inspect
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import tilelang
import torch
from tilelang.jit import JITImpl

from tlpool.adapter import callbacks, capture, handover, keys, own_search, upstream
from tlpool.adapter.releases import known, versions
from tlpool.adapter.simulated_gpu import device, fake_ops, stand_in, unsupported
from tlpool.core.gpus import Profile
from tlpool.core.request import Request
from tlpool.process.session import Notice

_ONLY_WITHOUT_A_GPU = "The program met an error that it would not meet on a GPU."
_tuner: ContextVar[str | None] = ContextVar("tuner", default=None)


class Policy(Protocol):
    def on_request(self, make: Callable[[], Request], tuner: str | None, is_loaded: bool = True) -> None: ...
    def on_lookup(self, entries: Sequence[str], make: Callable[[], Request]) -> None: ...
    def is_building(self) -> bool: ...
    def is_searching(self) -> bool: ...
    def search(self, call: own_search.TakenCall) -> None: ...
    def on_bypass(self, text: str, kind: Notice | None) -> None: ...
    def is_recording(self) -> bool: ...
    def tell(self, kind: Notice, text: str) -> None: ...


_policy: Policy


def install(policy: Policy, simulated: Profile | None) -> None:
    global _policy
    _policy = policy
    if notice := known.plain_notice(tilelang.__version__):
        policy.tell(Notice.WARNING, notice)
    callbacks.remember_stock()
    upstream.patch("JITKernel.__init__", _construct)
    device.on_refusal = functools.partial(policy.tell, Notice.ERROR)
    if simulated:
        device.install(simulated)
        capture.install()
        capture.begin().on_request = _on_captured
        fake_ops.on_fake_path = functools.partial(policy.tell, Notice.WARNING)
        capture.stand_in_type = stand_in.ProgramStandIn
        if device.is_rehearsal:
            upstream.patch("JITKernel.__new__", _stand_in)
        unsupported.on_error = lambda error: policy.tell(Notice.ERROR, f"{_ONLY_WITHOUT_A_GPU} {error}")
        return
    keys.install()
    keys.listeners.append(_on_key)
    handover.install(policy.is_building, _provide)
    own_search.install(policy.is_searching, _search, ask_again)
    upstream.patch("AutoTuner._ensure_jit_functions", _mark_configs)
    upstream.patch("AutoTuner._load_result_from_disk", _load_tuned)
    upstream.patch("compile_grouped_unit_tvm_ffi", _compile_grouped)


def answer_as(gpu: Profile) -> None:
    """For a program that has no GPU, and really compiles."""
    device.install(gpu)
    if gpu.kind != "c":
        vars(torch.cuda).update(current_device=lambda: 0, set_device=lambda device: None)


def ask_again() -> None:
    """Empty each jit function's own memory, or a kernel from before the session would go unseen."""
    if tilelang.is_cache_enabled():
        frozen = gc.get_freeze_count()
        gc.unfreeze()  # servers freeze their objects after start-up, which hides them from this search
        jits = [thing for thing in gc.get_referrers(JITImpl) if type(thing) is JITImpl]
        if frozen:
            gc.freeze()
        for jit in jits:
            upstream.get("_kernel_cache", jit).clear()
            upstream.get("_call_form_cache", jit).clear()


def _on_key(keyed: keys.Keyed) -> None:
    make = functools.cache(lambda: keys.to_request(*keyed))
    _policy.on_request(make, _tuner.get())
    _provide(keyed, make)


def _provide(keyed: keys.Keyed, make: Callable[[], Request] | None = None) -> None:
    entries = [keys.entry_of(key) for key in (keyed[0], *keyed[1]["aliases"])]
    _policy.on_lookup(entries, make or (lambda: keys.to_request(*keyed)))


def _on_captured(captured: capture.Captured) -> None:
    if device.is_rehearsal or not device.unanswered:  # after that the program is guessing
        _policy.on_request(lambda: captured.request, capture.tuner_name())


def _construct(stock: Callable[..., None], kernel: Any, func: Any = None, *args: Any, **kwargs: Any) -> None:
    """Under a check or a profile, only a compile that no key announced gets this far."""
    if not kwargs.get("from_database"):
        _note_bypass(func)
    with contextlib.nullcontext() if kwargs.get("from_database") else handover.turn_to_compile():
        stock(kernel, func, *args, **kwargs)


def _stand_in(cls: type, *args: Any, **kwargs: Any) -> Any:
    """In a rehearsal, the program goes on past such a compile."""
    call = inspect.signature(tilelang.JITKernel.__init__).bind(None, *args, **kwargs)
    call.apply_defaults()
    if call.arguments["from_database"] or call.arguments["func"] is None:
        return object.__new__(cls)
    _note_bypass(call.arguments["func"])
    return stand_in.ProgramStandIn(call.arguments, lambda: None)


def _note_bypass(func: Any) -> None:
    disabled = not tilelang.is_cache_enabled()
    cause = "TileLang's cache is turned off" if disabled else "it bypasses TileLang's cache"
    text = f"The program compiles {func.attrs['global_symbol']} on every run, since {cause}."
    _policy.on_bypass(text, Notice.ERROR if disabled else None)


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
    if (result := stock(tuner, key)) is not None:
        _policy.tell(Notice.ASKED, key)
        _note_all_configs(tuner)
    return result


def _search(call: own_search.TakenCall) -> None:
    _policy.search(call)
    if call.result:
        _note_all_configs(call.tuner)


def _note_all_configs(tuner: Any) -> None:
    compile_config, _ = upstream.get("_ensure_jit_functions", tuner)()
    _note_configs(lambda config: compile_config(**versions.config_keywords(config)), tuner.configs)


def _compile_grouped(stock: Any, unit_items: Any, compile_args: Any, elaborate_func: Any, **more: Any) -> Any:
    text = "The autotuner's grouped compile bypasses TileLang's cache. Turn it off to use prebuilt kernels."
    _policy.on_bypass(text, Notice.WARNING)
    configs = (config for _, config in unit_items)
    _note_configs(lambda config: compile_args.compile_program(elaborate_func(**config)), configs)
    return stock(unit_items=unit_items, compile_args=compile_args, elaborate_func=elaborate_func, **more)


def _note_configs(compile_config: Callable[[Any], object], configs: Iterable[Any]) -> None:
    name = uuid.uuid4().hex
    for config in configs if _policy.is_recording() and tilelang.is_cache_enabled() else ():
        with contextlib.suppress(Exception):  # the autotuner, too, passes over a config that raises
            if keyed := keys.probe(functools.partial(compile_config, config)):
                _policy.on_request(functools.partial(keys.to_request, *keyed), name, is_loaded=False)
