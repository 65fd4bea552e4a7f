"""A request's build context in this process. Every way in computes it here."""

import functools
import os
from collections.abc import Mapping

from tlpool.adapter import toolchain
from tlpool.adapter.environment import CUTEDSL_SETTINGS
from tlpool.core import headers
from tlpool.core.build_context import UNKNOWN, BuildContext
from tlpool.core.recording import RecordedKernel
from tlpool.core.request import Request

_SPANS = "TILELANG_ENABLE_IR_SPAN"
VARIABLES = (*headers.NVCC_FLAGS, *CUTEDSL_SETTINGS, _SPANS)


def recorded(kernel: RecordedKernel, env: Mapping[str, str], cwd: str | None = None) -> BuildContext:
    """With its own callbacks, today's nvcc, and today's headers where this machine has them."""
    request = kernel.request
    callbacks = dict.fromkeys(request.callbacks, UNKNOWN) | request.context.callbacks
    cwd = cwd or working_folder()
    return of(request, env, callbacks, _carried(kernel, cwd), cwd)


def recorded_headers(kernel: RecordedKernel, built: BuildContext) -> dict[str, bytes]:
    """The files of a context that `recorded` gave, by absolute path. There are none past the limit."""
    cwd = working_folder()
    files = headers.contents(built.headers, cwd, _carried(kernel, cwd)) or {}
    return {headers.absolute(path, cwd): data for path, data in files.items()}


def of(
    request: Request,
    env: Mapping[str, str],
    callbacks: Mapping[str, str],
    carried: Mapping[str, bytes] = {},
    cwd: str | None = None,
) -> BuildContext:
    uses_nvcc = request.kind == "cuda" and request.backend != "nvrtc" and "nvrtc" not in request.toolchain
    names = headers.NVCC_FLAGS * uses_nvcc + CUTEDSL_SETTINGS * (request.backend == "cutedsl")
    variables = {name: value for name in names if (value := env.get(name, "").strip())}
    has_lines = (request.pass_configs or {}).get("tl.emit_line_directives")
    if has_lines and env.get(_SPANS, "1").lower() not in ("1", "true", "yes", "on"):
        variables[_SPANS] = "0"
    return BuildContext(
        headers.digests(request, variables, cwd or working_folder(), carried=carried),
        dict(callbacks),
        variables,
        _nvcc() if uses_nvcc and not request.toolchain else None,
    )


def counterpart(built: BuildContext) -> BuildContext:
    """What this machine has in place of each part of an entry's context. Callbacks cannot be known."""
    names = {*built.variables, *(headers.NVCC_FLAGS if built.nvcc else ())} & {*VARIABLES}
    return BuildContext(
        {path: digest for path in built.headers if (digest := headers.digest(path))},
        built.callbacks,
        {name: value for name in names if (value := os.environ.get(name, "").strip())},
        built.nvcc and _nvcc(),
    )


def adopt(context: BuildContext) -> None:
    """Before lowering: the user's code may have set a variable for just this kernel."""
    for name in VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(context.variables)


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return os.sep


def _carried(kernel: RecordedKernel, cwd: str) -> dict[str, bytes]:
    return {headers.absolute(path, cwd): data for path, data in kernel.headers.items()}


def _nvcc() -> str | None:
    return _nvcc_found_by(*map(os.environ.get, toolchain.NVCC_VARIABLES))


@functools.cache
def _nvcc_found_by(*_variables: str | None) -> str | None:
    return toolchain.nvcc_version()
