"""A job's `@tilelang.autotune` call: finding it, and making the result that it would have saved."""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from tilelang.autotuner.param import AutotuneResult
from tilelang.autotuner.tuner import AutoTuner
from tilelang.cache.kernel_cache import KernelCache

from tlpool.adapter import capture
from tlpool.adapter.user_code import pickling
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.cache import entries
from tlpool.core.measurement import Exported, OwnConfig, is_passing

_CALLBACKS = ("ref_prog", "supply_prog", "manual_check_prog")


@dataclass(frozen=True)
class TunerCall:
    tuner: Any
    key: str | None
    obstacle: str | None  # why there is no key
    inputs: list[Any] | None  # what the job gave to `set_autotune_inputs`

    def configs(self) -> tuple[OwnConfig, ...]:
        return tuple(
            OwnConfig(json.loads(json.dumps(config, default=str)), pickling.dumps(config).data)
            for config in self.tuner.configs
        )

    def export(self, kernel: Any, config: dict[str, Any], latency_ms: float, root: Path) -> Exported:
        if self.key is None:
            return Exported(None, self.obstacle)
        folder = self.tuner._get_cache_dir(str(root)) / self.key
        AutotuneResult(latency_ms, config, func=kernel.prim_func, kernel=kernel).save_to_disk(folder)
        if not folder.is_dir():  # TileLang only logs why
            return Exported(None, f"TileLang cannot save a result of its {kernel.execution_backend} backend")
        return Exported(entries.read(root, folder.relative_to(root).as_posix()))


class _Reached(BaseException):
    """Leaves the job at its first compile, past any `except Exception` of the user's."""


def find(call: Callable[[], object], on_kernel: Callable[[Any, Any], None]) -> TunerCall | None:
    """Run a job until TileLang has made the tuner's key. None if it asks for a plain kernel, or fails.

    `on_kernel` is given a plain kernel's TIR and `out_idx`.
    """
    generate_key = AutoTuner.generate_cache_key

    def at_key(tuner: Any, *args: Any, **kwargs: Any) -> NoReturn:
        if capture.picks_a_config(tuner, list(tuner.configs)):
            raise _Reached(None)
        inputs = pickling.autotune_inputs()
        try:
            key = generate_key(tuner, *args, **kwargs)
        except (TypeError, OSError) as error:
            obstacle = f"TileLang can make no key for it: {error}"
            raise _Reached(TunerCall(tuner, None, obstacle, inputs)) from None
        given = " or ".join(name for name in _CALLBACKS if getattr(tuner.profile_args, name) is not None)
        what = f"a tuner that has a {given}" if inputs is None else "a call under `set_autotune_inputs`"
        raise _Reached(TunerCall(tuner, key, f"TileLang caches no result for {what}", inputs))

    def at_compile(_cache: Any, func: Any, out_idx: Any, *_: Any, **__: Any) -> NoReturn:
        on_kernel(func, out_idx)
        raise _Reached(None)

    with (
        mock.patch.object(AutoTuner, "generate_cache_key", at_key),
        mock.patch.object(KernelCache, "cached", at_compile),
        # It would write autotuner.log in the working folder.
        mock.patch.object(sys.modules[AutoTuner.__module__], "_init_logger_handlers"),
    ):
        try:
            call()
        except _Reached as reached:
            found: TunerCall | None = reached.args[0]
            return found
        except Exception as error:  # a job may need its config; if it is broken, its builds say so
            if is_passing(explain(error)):  # they would not, and its own reference would be lost
                raise
    return None
