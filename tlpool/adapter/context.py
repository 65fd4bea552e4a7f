"""A request's build context in this process. Every way in computes it here."""

import functools
import os
from collections.abc import Mapping

from tlpool.adapter import toolchain
from tlpool.adapter.environment import CUTEDSL_SETTINGS
from tlpool.core import headers
from tlpool.core.build_context import UNKNOWN, BuildContext
from tlpool.core.request import Request

_SPANS = "TILELANG_ENABLE_IR_SPAN"
VARIABLES = (*headers.NVCC_FLAGS, *CUTEDSL_SETTINGS, _SPANS)


def recorded(request: Request, env: Mapping[str, str]) -> BuildContext:
    """Of a request from another time: with its own callbacks, and with today's headers and nvcc."""
    return of(request, env, dict.fromkeys(request.callbacks, UNKNOWN) | request.context.callbacks)


def of(request: Request, env: Mapping[str, str], callbacks: Mapping[str, str]) -> BuildContext:
    uses_nvcc = request.kind == "cuda" and request.backend != "nvrtc" and "nvrtc" not in request.toolchain
    names = headers.NVCC_FLAGS * uses_nvcc + CUTEDSL_SETTINGS * (request.backend == "cutedsl")
    variables = {name: value for name in names if (value := env.get(name, "").strip())}
    has_lines = (request.pass_configs or {}).get("tl.emit_line_directives")
    if has_lines and env.get(_SPANS, "1").lower() not in ("1", "true", "yes", "on"):
        variables[_SPANS] = "0"
    return BuildContext(
        headers.digests(request, variables, working_folder()),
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


def _nvcc() -> str | None:
    return _nvcc_found_by(*map(os.environ.get, toolchain.NVCC_VARIABLES))


@functools.cache
def _nvcc_found_by(*_variables: str | None) -> str | None:
    return toolchain.nvcc_version()
