"""CuTeDSL's cubin, which TileLang compiles at a kernel's first launch.

That compile reads only the arguments' shapes and is told the architecture, so it needs no GPU.
"""

import contextlib
import os
from pathlib import Path
from typing import Any, NoReturn

from tilelang import tvm

from tlpool.adapter import upstream
from tlpool.adapter.lowering.backends import Compiled
from tlpool.adapter.simulated_gpu import stand_in
from tlpool.adapter.simulated_gpu.libraries import cute_kernels
from tlpool.adapter.user_code.tracebacks import explain
from tlpool.core.request import Usage
from tlpool.nvcc import cubin
from tlpool.results import CUTEDSL_CUBIN, headline

_NONE_MADE = "CuTeDSL made no cubin ahead of the first launch"
_SIZES = (256, 768)  # for what is symbolic. Two, to see that the machine code does not depend on it


def add_cubin(cache: Any, kernel: Any, entry: Path) -> Usage:
    """The entry is whole without it, so a failure is only logged, and a crash is kept in a fork."""
    made = entry.with_name(CUTEDSL_CUBIN)
    if not (pid := os.fork()):
        try:
            made.write_bytes(_cubin_for_any_sizes(kernel))
            os._exit(0)
        except BaseException as error:
            print(f"{_NONE_MADE}: {headline(explain(error))}", flush=True)
        finally:
            os._exit(1)
    if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
        if status < 0:
            print(f"{_NONE_MADE}: it died of signal {-status}.", flush=True)
        made.unlink(missing_ok=True)
        return Usage()
    kept = made.rename(entry / CUTEDSL_CUBIN)
    if write_manifest := upstream.get("_write_manifest", cache):
        write_manifest(str(entry))
    return cubin.usage(kept.read_bytes())


def _cubin_for_any_sizes(kernel: Any) -> bytes:
    distinct = {repr(each): each for each in (_arguments(kernel, size) for size in _SIZES)}
    cubins = [_compile(kernel.adapter, arguments) for arguments in distinct.values()]
    if len(set(map(cubin.machine_code, cubins))) > 1:
        raise ValueError("its machine code depends on the sizes of the first launch")
    return cubins[0]


def _compile(adapter: Any, arguments: list[Any]) -> bytes:
    os.environ["CUTE_DSL_ARCH"] = str(adapter.target.attrs["arch"])  # or it would start the driver to ask
    module, cute_kernels.is_lowering = adapter.pymodule, True

    def generate_only(generate: Any, *args: Any) -> NoReturn:
        generate(*args)
        raise Compiled

    upstream.patch("_check_dynamic_smem", lambda *_: None, module)
    with upstream.patch("_generate_cubin_if_needed", generate_only, module), contextlib.suppress(Compiled):
        module.call(*arguments, stream=0)
    return bytes(upstream.get("_cubin_path", module).read_bytes())


def _arguments(kernel: Any, size: int) -> list[Any]:
    """A meta tensor or a number for each parameter, then the symbolic sizes."""
    func = kernel.prim_func
    symbols = kernel.adapter.dynamic_symbolic_map
    values = {var: tvm.tirx.const(size, var.dtype) for var in symbols if "int" in str(var.dtype)}
    arguments: list[Any] = []
    for var, param in zip(func.params, kernel.params, strict=True):
        if var in func.buffer_map:
            arguments.append(stand_in.meta_tensor(param, values))
        else:
            arguments.append(float(size) if "float" in str(var.dtype) else size)
    return arguments + [size] * len(kernel.adapter.dynamic_symbolic_order)
