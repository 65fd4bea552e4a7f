"""One contender's whole process: `python -m bench.contender NAME WORKLOAD COUNT [ADDRESS]`.

The cache is TILELANG_CACHE_DIR. The last line printed is JSON. With BENCH_GPU set to a key of ARCHS, the
kernels are for that card, and those that it cannot have are passed over.
"""

import contextlib
import importlib
import json
import os
import sys
import time
from collections import Counter
from pathlib import Path

from bench import mix

ARCHS = {"A100": "sm_80", "H100": "sm_90a", "B200": "sm_100a"}
MAY_FAIL = "BENCH_GPU" in os.environ
GPU = os.environ.get("BENCH_GPU", "H100")
TARGET = {"kind": "cuda", "arch": ARCHS[GPU]}


def run_tlpool(workload: str, count: int, address: str | None, server: bool) -> dict:
    import tlpool

    if workload == "mix":
        jobs = [tlpool.Job(f"{mix.FILE}:{name}", kwargs=kwargs) for name, kwargs in mix.rows(count)]
    else:
        file = Path(__file__).with_name(f"{workload}.py")
        jobs = [tlpool.Job(f"{file}:build_row", (row,)) for row in range(count)]
    with tlpool.Pool(GPU, address=address, server=server) as pool:
        report = pool.warm(jobs)
    if not MAY_FAIL:
        report.raise_for_failures()
    jobs = [dict(result.seconds) for result in report.results]
    phases = Counter()
    for result in report.results:
        phases.update(result.seconds)
    runs = {span for result in report.results for span in result._spans if span.phase == "nvcc"}
    if page := os.environ.get("BENCH_PAGE"):
        from tlpool.reports import files

        files.write(report, Path(page))
    return {"phases": phases, "runs": len(runs), "jobs": jobs}


def start_server() -> dict:
    import tlpool
    from tlpool.server import running

    with tlpool.Pool(GPU, server=True) as pool:
        pool.warm([tlpool.Job(f"{mix.FILE}:gemm", (256, 256, 256), {"bk": 16})]).raise_for_failures()
    (server,) = running.servers()
    return {"server": server.process.pid}


def run_peer(name: str, workload: str, count: int) -> dict:
    import tilelang

    tilelang.set_log_level("WARNING")
    functions = _mix_functions(count) if workload == "mix" else _real_functions(workload, count)
    kernels = tilelang.par_compile(
        functions,
        target=TARGET,
        pass_configs={"tl.cuda_compiler": "nvrtc"} if name == "nvrtc" else None,
        num_workers=len(os.sched_getaffinity(0)) if name != "threads" else None,
        **({} if name == "threads" else {"executor": "process"}),  # older releases have only threads
        ignore_error=MAY_FAIL,
    )
    assert MAY_FAIL or (len(kernels) == count and all(kernels))
    return {}


def _with_options(function, out_idx, pass_configs, compile_flags):
    """As attributes, so that one `par_compile` call takes all the kernels and never waits between kinds."""
    attributes = {
        "tilelang_out_idx": [out_idx] if isinstance(out_idx, int) else out_idx,
        "tilelang_pass_configs": {getattr(k, "value", k): v for k, v in (pass_configs or {}).items()},
        "tilelang_compile_flags": [compile_flags] if isinstance(compile_flags, str) else compile_flags,
    }
    return function.with_attrs({name: value for name, value in attributes.items() if value})


def _mix_functions(count: int) -> list:
    from configs import kernels

    jits = [(getattr(kernels, name), kwargs) for name, kwargs in mix.rows(count)]
    return [_with_options(jit.get_tir(**kwargs), jit.out_idx, jit.pass_configs, None) for jit, kwargs in jits]


def _real_functions(workload: str, count: int) -> list:
    from unittest import mock

    import torch

    functions = []

    def note(func, out_idx, pass_configs, compile_flags, **_):
        functions.append(_with_options(func, out_idx, pass_configs, compile_flags))
        return lambda *_: None

    if not torch.cuda.is_available():  # these libraries ask about the device
        from tlpool.adapter.simulated_gpu import device, simulation
        from tlpool.core import gpus

        simulation.install(gpus.resolve(GPU))
        device.install(gpus.resolve(GPU))
    real = importlib.import_module(f"bench.{workload}")

    with mock.patch.object(sys.modules["tilelang.jit"], "cached", note):
        for row in range(count):
            with contextlib.suppress(*[Exception] * MAY_FAIL):
                real.build_row(row)
    return functions


def one_kernel(name: str) -> dict:
    """Seconds for each of five new GEMMs, in a process or a pool that has already built one."""
    rows = [kwargs for kernel, kwargs in mix.rows(12) if kernel == "gemm"]
    if name == "tlpool":
        import tlpool

        pool = tlpool.Pool("H100")

        def build(kwargs):
            assert pool.submit(tlpool.Job(f"{mix.FILE}:gemm", kwargs=kwargs)).result().status == "built"
    else:
        os.environ["TILELANG_DEFAULT_TARGET"] = json.dumps(TARGET)
        from configs import kernels

        def build(kwargs):
            kernels.gemm(**kwargs)

    seconds = []
    for kwargs in rows:
        start = time.monotonic()
        build(kwargs)
        seconds.append(time.monotonic() - start)
    return {"each": seconds[1:]}


if __name__ == "__main__":
    name, workload, count, address = (*sys.argv[1:], None)[:4]
    if workload == "one":
        details = one_kernel(name)
    elif name == "first":
        details = start_server()
    elif name in ("tlpool", "server"):
        details = run_tlpool(workload, int(count), address, name == "server")
    else:
        details = run_peer(name, workload, int(count))
    print("\n" + json.dumps(details))
