"""One kernel in each form that libraries use."""

import dataclasses
import functools

import tilelang
import tilelang.language as T
import torch
from tilelang.autotuner import AutoTuner


def program(n, dtype="float32", step=1.0):
    @T.prim_func
    def add(x: T.Tensor((n,), dtype), y: T.Tensor((n,), dtype)):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(n):
                y[i] = x[i] + step

    return add


@tilelang.jit(out_idx=[-1])
def lazy(n, dtype="float32", step=1.0):
    return program(n, dtype, step)


@tilelang.jit
def eager(x, step=1.0):
    n = T.const("n")
    x: T.Tensor((n,), T.float32)
    y = T.empty((n,), T.float32)
    with T.Kernel(1, threads=32):
        for i in T.Parallel(n):
            y[i] = x[i] * step
    return y


def factory(n, dtype):
    assert isinstance(dtype, T.dtype)

    @tilelang.jit(out_idx=[-1])
    def kernel(step):
        return program(n, dtype, step)

    return kernel


PRIM_FUNC = program(33)


@dataclasses.dataclass(frozen=True)
class Settings:
    n: int
    dtype: torch.dtype


@tilelang.jit(out_idx=[-1])
def typed(settings, steps, dtype):
    assert (type(settings), type(steps), type(dtype)) == (Settings, tuple, T.dtype)
    return program(settings.n, T.dtype(settings.dtype), float(sum(steps)))


class Forwarding:
    """Defers `tilelang.jit` until an attribute is read, as vLLM does."""

    def __init__(self, function):
        self._function = function

    @functools.cached_property
    def _kernel(self):
        return tilelang.jit(self._function)

    def __getattr__(self, name):
        return getattr(self._kernel, name)

    def __call__(self, *args, **kwargs):
        return self._kernel(*args, **kwargs)


def calling(function):
    """Defers it until the first call, as SGLang does."""
    kernel = functools.cache(lambda: tilelang.jit(function))
    return functools.wraps(function)(lambda *args, **kwargs: kernel()(*args, **kwargs))


forwarding = Forwarding(eager.func.orig_func)
called = calling(eager.func.orig_func)


def every_route():
    lazy(40)
    tilelang.compile(program(41), out_idx=[1])
    tilelang.cache.cached(program(42), [1])
    tilelang.par_compile([program(43), program(44)], out_idx=[1])
    tilelang.par_compile([program(45)], out_idx=[1], executor="process")
    lazy.par_compile([{"n": 46}])


def chained():
    """The second kernel's size is that of the first one's output."""
    out = eager(torch.empty(47, device="meta"))
    assert out.device.type == "meta"
    return lazy(out.shape[0] + 1)


@tilelang.autotune(
    configs=[{"step": 2.0}, {"step": 3.0, "pass_configs": {"tl.enable_fast_math": True}}, {"step": None}]
)
@tilelang.jit(out_idx=[-1])
def tuned(n, step=1.0):
    return program(n, step=float(step))


def tuned_inside():
    tuner = AutoTuner.from_kernel(lambda step: program(51, step=step), [{"step": 4.0}, {"step": 5.0}])
    return tuner.set_compile_args(out_idx=[-1]).run(enable_grouped_compile=True)


@tilelang.autotune(configs=[{"step": 6.0}, {"step": 7.0}])
@tilelang.jit(out_idx=[-1])
def tuned_on_any_release(n, step=1.0):
    return program(n, step=step)


def nothing():
    return None


def wants_source():
    return lazy(52).get_kernel_source()


def fixed_target():
    return tilelang.compile(program(53), target={"kind": "cuda", "arch": "sm_80"})


def asks_the_device():
    from tilelang.carver.arch import driver

    sms = torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    assert driver.get_num_sms() == sms
    assert driver.get_registers_per_block() == 65536
    return lazy(sms, step=float(torch.cuda.get_device_capability()[0]))


def swallows(question):
    try:
        eval(question)
    except Exception:
        return lazy(54)


def allocates():
    lengths = torch.tensor([30, 31], device="cuda")
    out = lazy(int(lengths.sum()))(torch.randn(61, device="cuda"))
    assert out.is_cuda and out.max() > 1e6
    lazy(62)
