"""Making a job ask for one config only. A job's child runs nothing else, so no hook is undone."""

import sys
from typing import Any

from tilelang.autotuner.tuner import AutoTuneImpl, AutoTuner

from tlpool.adapter.user_code import pickling
from tlpool.core.measurement import Candidate
from tlpool.jobs import Job


def apply(job: Job) -> None:
    if not isinstance(job, Candidate):
        return
    if job.own is not None:
        _narrow_tuner(pickling.loads(job.own))
        return
    AutoTuneImpl.compile = lambda tuned, *args, **kwargs: tuned.jit_impl.compile(*args, **kwargs)
    if job.passes:
        _add_pass_configs(dict(job.passes))


def _narrow_tuner(config: dict[str, Any]) -> None:
    run = AutoTuner.run

    def refuse(*_: Any, **__: Any) -> None:
        raise RuntimeError("The job makes several `@autotune` calls. Tune each as a job of its own.")

    def run_one(tuner: Any, *_: Any, **__: Any) -> Any:
        AutoTuner.run, tuner.configs = refuse, [config]
        return run(tuner)

    AutoTuner.run = run_one


def _add_pass_configs(passes: dict[str, Any]) -> None:
    jit = vars(sys.modules["tilelang.jit"])
    cached = jit["cached"]

    def with_passes(*args: Any, pass_configs: dict[str, Any] | None = None, **kwargs: Any) -> Any:
        return cached(*args, pass_configs={**(pass_configs or {}), **passes}, **kwargs)

    jit["cached"] = with_passes
