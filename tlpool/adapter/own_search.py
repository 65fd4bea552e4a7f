"""Taking a program's `@autotune` call over, at the point where TileLang would compile every config."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tilelang
import torch
from tilelang.autotuner import AutoTuner
from tilelang.autotuner.param import AutotuneResult

from tlpool.adapter import keys, upstream
from tlpool.adapter.releases import versions
from tlpool.core.request import Request

if TYPE_CHECKING:
    from tlpool.core.measurement import Exported


@dataclass
class TakenCall:
    tuner: Any
    forget_kernels: Callable[[], None]
    key: str | None = None
    make_key: Callable[[], str] = str
    result: Any = None

    @property
    def name(self) -> str:
        return str(getattr(self.tuner.fn, "__name__", "a kernel"))

    @property
    def is_checked(self) -> bool:
        return self.tuner.profile_args.ref_prog is not None and not self.tuner.profile_args.skip_check

    def checks(self) -> Callable[..., None]:
        """A job's function, from which a GPU process learns the call's inputs, reference and tolerances."""
        function = functools.partial(_tune_nothing, self.tuner.profile_args)
        vars(function)["__name__"] = self.name
        return function

    def request(self, config: dict[str, Any]) -> Request:
        compile_config = functools.partial(self._compile, config)
        if not (keyed := keys.probe(compile_config)):  # the program has this kernel already
            self.forget_kernels()
            keyed = keys.probe(compile_config)
        if not keyed:
            raise RuntimeError("The config asks TileLang's cache for no kernel.")
        return keys.to_request(*keyed)

    def finish(self, config: dict[str, Any], latency_ms: float) -> None:
        kernel = self._compile(config).update_tuner_result(
            latency=latency_ms, config=config, ref_latency=None
        )
        source = kernel.get_kernel_source()
        self.result = AutotuneResult(latency_ms, config, libcode=source, func=kernel.prim_func, kernel=kernel)

    def export(self, root: Path) -> "Exported | None":
        """What TileLang would have saved, if it would."""
        from tlpool.adapter.benchmark.tuner_call import TunerCall

        if self.key is None or tilelang.env.is_autotune_cache_disabled():
            return None
        call = TunerCall(self.tuner, self.key, None, None, self.make_key)
        return call.export(self.result.kernel, self.result.config, self.result.latency, root)

    def _compile(self, config: dict[str, Any]) -> Any:
        compile_config, _ = upstream.get("_ensure_jit_functions", self.tuner)()
        return compile_config(**versions.config_keywords(config))


class _Finished(BaseException):
    """Leaves TileLang's `run`."""


def install(
    is_wanted: Callable[[], bool], search: Callable[[TakenCall], None], forget_kernels: Callable[[], None]
) -> None:
    """If `search` does not finish the call, TileLang tunes as it always does."""

    def run(stock: Any, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        prepare = (
            is_wanted() and tilelang.is_cache_enabled() and upstream.get("_prepare_compile_execution", tuner)
        )
        if not prepare:
            return stock(tuner, *args, **kwargs)
        call, generate_key = TakenCall(tuner, forget_kernels), upstream.get("generate_cache_key", tuner)

        def note_key(*args: Any, **kwargs: Any) -> Any:
            call.make_key = functools.partial(generate_key, *args, **kwargs)
            call.key = call.make_key()
            return call.key

        def search_first(*args: Any, **kwargs: Any) -> Any:
            search(call)
            if call.result:
                raise _Finished
            return prepare(*args, **kwargs)

        # On this tuner alone, since other threads may be tuning too.
        hooks = {"generate_cache_key": note_key, "_prepare_compile_execution": search_first}
        vars(tuner).update(hooks)
        try:
            return stock(tuner, *args, **kwargs)
        except _Finished:
            return call.result
        finally:
            for name in hooks:
                del vars(tuner)[name]

    upstream.patch("AutoTuner.run", run)


def card_in_use() -> str:
    """As `nvidia-smi` names it."""
    if not torch.cuda.is_available():
        raise RuntimeError("The program sees no GPU.")
    return f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"


def _tune_nothing(profile_args: Any, *_: Any) -> None:
    tuner = AutoTuner(_no_kernel, [{}])
    tuner.profile_args = profile_args
    tuner.run()


def _no_kernel() -> None:
    pass
