"""Making a job ask for one config only. A job's child runs nothing else, so no hook is undone."""

from typing import Any

from tlpool.adapter import upstream
from tlpool.adapter.user_code import pickling
from tlpool.core.measurement import Candidate
from tlpool.jobs import Job


def apply(job: Job) -> None:
    if not isinstance(job, Candidate):
        return
    unrun = [] if job.own is None else [pickling.loads(job.own)]

    def run_one(run: Any, tuner: Any, *_: Any, **__: Any) -> Any:
        if not unrun:
            raise RuntimeError("The job makes several `@autotune` calls. Tune each as a job of its own.")
        tuner.configs = [unrun.pop()]
        return run(tuner)

    def with_passes(cached: Any, *args: Any, pass_configs: Any = None, **kwargs: Any) -> Any:
        return cached(*args, pass_configs={**(pass_configs or {}), **dict(job.passes or ())}, **kwargs)

    if unrun:
        upstream.patch("AutoTuner.run", run_one)
        return
    upstream.patch(
        "AutoTuneImpl.compile", lambda _, tuned, /, *args, **kw: tuned.jit_impl.compile(*args, **kw)
    )
    if job.passes:
        upstream.patch("jit.cached", with_passes)
