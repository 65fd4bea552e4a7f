"""What programs under `tlpool run` do in the tests."""

import contextlib
import os
import sys
import threading

import tilelang
from forms import lazy, program

AT_ONCE = len(os.sched_getaffinity(0)) + 5  # more threads than TileLang would start


def refuse_to_compile():
    def refuse(self, func, *_):
        raise AssertionError(f"the program compiled {func.attrs['global_symbol']}")

    tilelang.JITKernel._compile_and_create_adapter = refuse


def forget_kernels():
    for cache in sys.modules["tilelang.cache"]._dispatch_map.values():
        cache._memory_cache.clear()


@contextlib.contextmanager
def asked_together(count):
    """No kernel reaches the server until this many are being asked for."""
    from tlpool.server import client

    barrier, build = threading.Barrier(count, timeout=60), client.build
    client.build = lambda *args: (barrier.wait(), build(*args))[1]
    yield
    client.build = build


@tilelang.autotune(configs=[{"step": 100.0 + step} for step in range(AT_ONCE)])
@tilelang.jit(out_idx=[-1])
def tuned(n, step=0.0):
    return program(n, step=step)


def in_each_way():
    refuse_to_compile()
    assert "add_kernel" in lazy(32).get_kernel_source()
    with asked_together(AT_ONCE):
        kernels = tilelang.par_compile(program(32, step=2.0 + step) for step in range(AT_ONCE))
    assert all(f"{2 + step:e}" in each.get_kernel_source() for step, each in enumerate(kernels))
    with asked_together(AT_ONCE), contextlib.suppress(RuntimeError):  # no config can be timed without a GPU
        tuned(32)


def in_forks(count, sizes):
    """Each fork asks for every kernel."""
    refuse_to_compile()
    forks = []
    for _ in range(count):
        if not (pid := os.fork()):
            os._exit(int(not all(lazy(n).get_kernel_source() for n in sizes)))
        forks.append(pid)
    assert [os.waitpid(pid, 0)[1] for pid in forks] == [0] * count


def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("it compiled")
