"""Hooks that turn each of TileLang's routes to a compile into a note of what was asked for."""

import functools
import inspect
import itertools
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
import tilelang
from tilelang.autotuner.param import AutotuneResult

from tlpool.adapter import environment, keys, upstream
from tlpool.adapter.releases import known, versions
from tlpool.adapter.simulated_gpu import device, fake_ops, invented
from tlpool.adapter.simulated_gpu.stand_in import StandIn
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.core.messages import KernelRequest
from tlpool.core.request import Request
from tlpool.errors import nearest


@dataclass(frozen=True)
class Captured:
    """A request, and the call of TileLang's cache that would build it in this process."""

    request: Request
    cache: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    unbuildable: str | None = None


@dataclass
class Recorder:
    keywords: frozenset[str] = frozenset()  # the job's own, checked for typing mistakes
    on_request: Callable[[Captured], None] = lambda captured: None
    asked: list[KernelRequest] = field(default_factory=list)
    captured: dict[str, Captured] = field(default_factory=dict)
    tuner: int | None = None
    config: str | None = None
    only_config: str | None = None  # an `@autotune` call that has this config asks for no other

    def note(self, captured: Captured) -> None:
        if (request := captured.request).key not in self.captured:
            moved = environment.moved_cache()
            self.captured[request.key] = captured
            asked = KernelRequest(request, captured.unbuildable, self.tuner, self.config, cache_dir=moved)
            self.asked.append(asked)
            self.on_request(captured)

    def end_import(self) -> None:
        """What was asked for so far is the module's own."""
        self.asked[:] = [msgspec.structs.replace(asked, at_import=True) for asked in self.asked]
        self.captured.clear()


recorder = Recorder()
tuners = itertools.count()
stand_in_type = StandIn
_RUN = uuid.uuid4().hex


def begin() -> Recorder:
    global recorder
    recorder = Recorder()
    return recorder


def tuner_name() -> str | None:
    """Of the `@autotune` call that is under way, and unlike that of any other process's."""
    return None if recorder.tuner is None else f"{_RUN}-{os.getpid()}-{recorder.tuner}"


def install() -> None:
    """From now on this process compiles nothing through TileLang's cache."""
    upstream.patch("KernelCache.cached", _cached)
    upstream.patch("AutoTuner.run", _tune)
    upstream.patch("_par_compile_process", _par_compile_here)
    upstream.patch("JITImpl.__post_init__", _drop_debug_output)
    upstream.patch("JITImpl.__call__", _note_remembered)
    if known.release(tilelang.__version__):  # these only improve an error, and read much of a jit function
        upstream.patch("JITFunc.get_tir", functools.partial(_check_keywords, False))
        upstream.patch("JITFunc._is_lazy_style", functools.partial(_check_keywords, True))
    upstream.patch("_do_bench_impl", _time)
    fake_ops.install()


def _time(_: Any, fn: Callable[[], object], *__: Any, quantiles: Any = None, **___: Any) -> Any:
    fn()
    return (
        [invented.milliseconds() for _ in quantiles]
        if quantiles and len(quantiles) > 1
        else invented.milliseconds()
    )


def _cached(stock: Any, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tilelang.is_cache_enabled():
        if device.is_rehearsal:
            return stock(cache, *args, **kwargs)  # it makes a JITKernel, which the hook reports
        raise RuntimeError("This code turns TileLang's cache off, so it would not use what tlpool builds.")
    key, inputs = keys.key_of(cache, *args, **kwargs)
    request = keys.to_request(key, inputs)
    captured = Captured(request, cache, args, kwargs, device.misfit(request))
    recorder.note(captured)
    return stand_in_type(inputs, lambda: recorder.note(captured))


def _par_compile_here(_: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    options = dict(inspect.signature(tilelang.par_compile).bind(*args, **kwargs).arguments)
    return list(tilelang.par_compile(**{**options, "num_workers": 1}, executor="thread"))


def _drop_debug_output(stock: Any, jit: Any) -> None:
    stock(jit)
    jit.debug_root_path = None  # TileLang would write the device source there, and a stand-in has none


def _note_remembered(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A kernel that the module made at import comes from TileLang's memory, yet the job asked for it."""
    if isinstance(result := stock(*args, **kwargs), StandIn):
        result.note_use()
    return result


def _check_keywords(early: bool, stock: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An eager kernel takes any keyword, since some name its constants, and ignores the rest.

    A lazy one is checked `early`: TileLang takes it for an eager one, and then blames something else.
    """
    result, parameters = stock(func, *args, **kwargs), func.signature.parameters
    unknown = recorder.keywords & kwargs.keys() - parameters.keys()
    if (
        not unknown
        or (early and func.tensor_args)
        or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    ):
        return result
    templates = upstream.get("p1_cache", func).values()
    constants = {match[3] for template in templates for match in (template.matcher or {}).values()}
    for name in sorted(unknown - constants):
        hint = nearest(name, [*parameters, *constants])
        raise TypeError(f"{func.__name__}() has no parameter or constant {name!r}.{hint}")
    return result


def picks_a_config(tuner: Any, configs: Sequence[Mapping[str, Any]]) -> bool:
    """TileLang does not tune a call that gives a tunable argument itself."""
    args, keywords = upstream.get("_kernel_parameters", tuner) or ((), ())
    given = {*dict(keywords), *list(inspect.signature(tuner.fn).parameters)[: len(args)]}
    return any(given & config.keys() - {"pass_configs"} for config in configs[:1])


def _tune(_stock: Any, tuner: Any, *_: Any, **__: Any) -> Any:
    """Ask for every config and measure none. The first good one stands for the winner."""
    compile_config, _elaborate = upstream.get("_ensure_jit_functions", tuner)()
    args, keywords = upstream.get("_kernel_parameters", tuner) or ((), ())
    configs = list(tuner.configs(*args, **dict(keywords)) if callable(tuner.configs) else tuner.configs)
    if not configs:
        raise ValueError("The `@autotune` kernel has no configs.")
    if picks_a_config(tuner, configs):
        kernel = compile_config()
        return AutotuneResult(func=kernel.prim_func, kernel=kernel)

    good, errors = [], []
    recorder.tuner = next(tuners)
    try:
        named = [(", ".join(f"{name}={value!r}" for name, value in each.items()), each) for each in configs]
        for recorder.config, config in [pair for pair in named if pair[0] == recorder.only_config] or named:
            try:
                good.append((config, compile_config(**versions.config_keywords(config))))
            except Exception as error:
                errors.append(error)
                recorder.asked.append(KernelRequest(None, explain(error), recorder.tuner, recorder.config))
    finally:
        recorder.tuner = recorder.config = None
    if not good:
        raise errors[0]
    config, kernel = good[0]
    kernel.config, kernel.latency, kernel.ref_latency = config, *[invented.number(1.0)] * 2
    if stand_in_type is not StandIn:  # to a job, the winner is of no account
        invented.note("the autotuner's winner")
    timings = {"latency": kernel.latency, "ref_latency": kernel.ref_latency}
    return AutotuneResult(config=config, func=kernel.prim_func, kernel=kernel, **timings)
