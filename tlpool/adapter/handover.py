"""Having TileLang's autotuner and `par_compile` ask for all their kernels at once.

Each asks for only as many at a time as it has cores, which would leave the server's batches small.
"""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import tilelang

from tlpool.adapter import keys, upstream
from tlpool.adapter.releases import versions

MOST_AT_ONCE = 256  # each takes a thread and a socket

_turns: ContextVar[threading.Semaphore | None] = ContextVar("turns", default=None)


def install(is_wanted: Callable[[], bool], provide: Callable[[keys.Keyed], None]) -> None:
    upstream.patch("_prepare_compile_execution", functools.partial(_tune_at_once, is_wanted, provide))
    upstream.patch("AutoTuner.run", functools.partial(_measure_on_arrival, is_wanted))
    upstream.patch("par_compile", functools.partial(_compile_at_once, is_wanted, provide))


def turn_to_compile() -> contextlib.AbstractContextManager[object]:
    """What the server does not build is compiled by no more threads at a time than the autotuner chose."""
    return _turns.get() or contextlib.nullcontext()


def _measure_on_arrival(is_wanted: Callable[[], bool], stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """By default the tuner measures nothing until its last compile ends. A caller's own choice stands."""
    if is_wanted() and tilelang.is_cache_enabled():
        signature = inspect.signature(stock)
        if "use_pipeline" in signature.parameters.keys() - signature.bind(*args, **kwargs).arguments.keys():
            kwargs["use_pipeline"] = True
    return stock(*args, **kwargs)


def _tune_at_once(
    is_wanted: Callable[[], bool],
    provide: Callable[[keys.Keyed], None],
    stock: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    call = inspect.signature(stock).bind(*args, **kwargs)
    given = call.arguments
    choose = upstream.get("_resolve_num_compile_workers", given["self"])
    if not (choose and is_wanted() and tilelang.is_cache_enabled()) or given["grouped_compile_active"]:
        return stock(*args, **kwargs)
    chosen, compile_config = choose(), given["compile_func"]
    turns = threading.Semaphore(chosen)

    def in_turns(**config: Any) -> Any:
        _turns.set(turns)  # the thread is this run's own
        if versions.tuner_holds_a_lock():  # so the wait has to be outside the call
            _build_first(functools.partial(compile_config, **config), provide)
        return compile_config(**config)

    given["compile_func"] = in_turns
    with upstream.patch("_resolve_num_compile_workers", lambda _: max(chosen, MOST_AT_ONCE), given["self"]):
        return stock(*call.args, **call.kwargs)


def _compile_at_once(
    is_wanted: Callable[[], bool],
    provide: Callable[[keys.Keyed], None],
    stock: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The kernels are built first, and stock's call then loads them, or compiles what is left."""
    if not (is_wanted() and tilelang.is_cache_enabled()):
        return stock(*args, **kwargs)
    call = inspect.signature(stock).bind(*args, **kwargs)
    funcs = call.arguments["funcs"] = list(call.arguments["funcs"])
    taken = inspect.signature(tilelang.compile).parameters
    options = {name: value for name, value in call.arguments.items() if name in taken}

    left = iter(funcs)

    def build() -> None:
        for func in left:
            _build_first(functools.partial(tilelang.compile, func, **options), provide)

    # Daemons, so that Ctrl-C need not wait for the builds.
    threads = [threading.Thread(target=build, daemon=True) for _ in funcs[:MOST_AT_ONCE]]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return stock(*call.args, **call.kwargs)


def _build_first(call: Callable[[], object], provide: Callable[[keys.Keyed], None]) -> None:
    with contextlib.suppress(Exception):  # the call itself meets it again
        if keyed := keys.probe(call):
            provide(keyed)
