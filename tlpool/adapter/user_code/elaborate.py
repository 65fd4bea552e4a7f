"""Running a job: finding its kernel, whatever the form, and calling it."""

import inspect
import sys
from types import ModuleType
from typing import Any

import tilelang
from tilelang.autotuner.tuner import AutoTuneImpl
from tilelang.jit import JITImpl
from tvm.tirx import PrimFunc

from tlpool.adapter import capture
from tlpool.adapter.simulated_gpu import device, fake_ops
from tlpool.adapter.simulated_gpu.stand_in import StandIn
from tlpool.adapter.user_code import candidates, deferred, module_state, pickling
from tlpool.core.messages import Call
from tlpool.errors import nearest
from tlpool.jobs import Job


def run(call: Call, module: ModuleType | None) -> str:
    """Run the job, so that the current recorder holds what it asks for. Returns a hint, if that is none."""
    job: Job = pickling.loads(call.payload)
    module_state.restore(call.state, device.was_asked)
    capture.recorder.keywords = frozenset(job.kwargs)
    candidates.apply(job)
    options = {
        "out_idx": list(job.out_idx) if isinstance(job.out_idx, tuple) else job.out_idx,
        "pass_configs": job.pass_configs and dict(job.pass_configs),
        "compile_flags": job.compile_flags,
        "execution_backend": job.execution_backend,
    }
    given = {name: value for name, value in options.items() if value is not None}
    result = _call(job, module)
    if isinstance(result, PrimFunc):
        tilelang.compile(result, **given)
    elif given:
        raise TypeError(
            f"{', '.join(given)} can be given only for a bare PrimFunc. This kernel sets its own."
        )
    elif isinstance(result, StandIn):
        result.note_use()
    if fake_ops.taken:
        return f" The op {fake_ops.taken[-1]} took its fake path: call the function behind it."
    return " It returned a kernel function: make this job the factory of another." if callable(result) else ""


def kernel_of(job: Job, module: ModuleType | None) -> Any:
    kernel = job.kernel
    if isinstance(kernel, Job):
        kernel = _call(kernel, module)
    elif isinstance(kernel, str):
        kernel = _attribute(module, kernel.rpartition(":")[2])
    if isinstance(kernel, deferred.Deferred):
        kernel = deferred.resolve(kernel)
    return kernel


def entry_point(kernel: Any) -> Any:
    """Calling an eager kernel itself would launch it."""
    return kernel.compile if isinstance(kernel, JITImpl | AutoTuneImpl) else kernel


def _call(job: Job, module: ModuleType | None) -> Any:
    kernel = kernel_of(job, module)
    if isinstance(kernel, PrimFunc):
        if job.args or job.kwargs:
            raise TypeError("A PrimFunc is already specialized, so its job takes no arguments.")
        return kernel
    if not callable(kernel):
        raise TypeError(f"The job's kernel is a {type(kernel).__name__}, which cannot be called.")
    return entry_point(kernel)(*job.args, **job.kwargs)


def _attribute(thing: Any, path: str) -> Any:
    for name in path.split("."):
        if inspect.ismodule(thing) and not hasattr(thing, name):
            place = getattr(sys.modules.get(thing.__name__), "__file__", None) or thing.__name__
            raise AttributeError(f"{place} has no {name!r}.{nearest(name, dir(thing))}")
        thing = getattr(thing, name)
    return thing
