"""A job's `@tilelang.autotune` call: finding it, and making the result that it would have saved."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tilelang.autotuner.param import AutotuneResult

from tlpool.adapter import capture, keys, upstream
from tlpool.adapter.releases import versions
from tlpool.adapter.user_code import pickling
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.cache import entries
from tlpool.core.measurement import Exported, OwnConfig, is_transient

_CALLBACKS = ("ref_prog", "supply_prog", "manual_check_prog")


@dataclass(frozen=True)
class TunerCall:
    tuner: Any
    key: str | None
    obstacle: str | None  # why there is no key
    inputs: list[Any] | None  # what the job gave to `set_autotune_inputs`
    make_key: Callable[[], str]

    def configs(self) -> tuple[OwnConfig, ...]:
        return tuple(
            OwnConfig(json.loads(json.dumps(config, default=str)), pickling.dumps(config).data)
            for config in self.tuner.configs
        )

    def export(self, kernel: Any, config: dict[str, Any], latency_ms: float, root: Path) -> Exported:
        if self.key is None:
            return Exported(None, self.obstacle)
        folder = (root / keys.entry_of(self.key)).parent.with_name(entries.TUNED) / self.key
        with versions.staging_in(root):
            AutotuneResult(latency_ms, config, func=kernel.prim_func, kernel=kernel).save_to_disk(folder)
        if not folder.is_dir():  # TileLang only logs why
            return Exported(None, f"TileLang cannot save a result of its {kernel.execution_backend} backend")
        others = versions.other_tuner_keys(self.tuner, kernel.prim_func, self.make_key)
        path, *aliases = (folder.relative_to(root).with_name(key).as_posix() for key in (self.key, *others))
        return Exported(entries.read(root, path), aliases=tuple(aliases))


class _Reached(BaseException):
    """Leaves the job at its first compile, past any `except Exception` of the user's."""


def find(call: Callable[[], object], on_kernel: Callable[[Any, Any], None]) -> TunerCall | None:
    """Run a job until TileLang has made the tuner's key. None if it asks for a plain kernel, or fails.

    `on_kernel` is given a plain kernel's TIR and `out_idx`.
    """

    def at_key(generate_key: Any, tuner: Any, *args: Any, **kwargs: Any) -> NoReturn:
        if capture.picks_a_config(tuner, list(tuner.configs)):
            raise _Reached(None)
        inputs, make_key = pickling.autotune_inputs(), functools.partial(generate_key, tuner, *args, **kwargs)
        given = " or ".join(name for name in _CALLBACKS if getattr(tuner.profile_args, name) is not None)
        what = f"a tuner that has a {given}" if inputs is None else "a call under `set_autotune_inputs`"
        try:
            key, obstacle = make_key(), f"TileLang caches no result for {what}"
        except (TypeError, OSError) as error:
            key, obstacle = None, f"TileLang can make no key for it: {error}"
        raise _Reached(TunerCall(tuner, key, obstacle, inputs, make_key))

    def at_compile(_stock: Any, _cache: Any, func: Any, out_idx: Any, *_: Any, **__: Any) -> NoReturn:
        on_kernel(func, out_idx)
        raise _Reached(None)

    with (
        upstream.patch("AutoTuner.generate_cache_key", at_key),
        upstream.patch("KernelCache.cached", at_compile),
        upstream.patch("_init_logger_handlers", lambda _: None),  # it would write autotuner.log here
    ):
        try:
            call()
        except _Reached as reached:
            found: TunerCall | None = reached.args[0]
            return found
        except Exception as error:  # a job may need its config; if it is broken, its builds say so
            if is_transient(explain(error)):  # they would not, and its own reference would be lost
                raise
    return None
