"""TileLang's settings in the caller, which the workers must share to build the same thing."""

import contextlib
import json
import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from tlpool.adapter import upstream
from tlpool.adapter.releases import known
from tlpool.core import gpus, headers
from tlpool.errors import SetupError

CUTEDSL_SETTINGS = (
    "CUTE_DSL_DEBUG",
    "CUTE_DSL_LINEINFO",
    "CUTE_DSL_ENABLE_ASSERTIONS",
    "CUTE_DSL_COMPILER_OPT",
    "CUTE_DSL_COMPILER_BACKEND",
)
# These change a key or a binary, so a recording keeps them. Paths are absent: a node keeps its own.
BUILD_SETTINGS = (
    "TILELANG_DEFAULT_TARGET",
    "TILELANG_EXECUTION_BACKEND",
    "TILELANG_LAYOUT_COST_MODEL",
    "TILELANG_EMIT_LINE_DIRECTIVES",
    "TILELANG_ENABLE_IR_SPAN",
    "TILELANG_KERNEL_CACHE_USE_LIB_STAMP",
    "TILELANG_HIP_SAVE_TEMP_FILES",
    *headers.NVCC_FLAGS,
    *CUTEDSL_SETTINGS,
)
_TIMEOUT = "TILELANG_COMPILE_TIMEOUT_SECONDS"
# These change the log, or how long a compile may take.
RUN_SETTINGS = (
    _TIMEOUT,
    "TILELANG_VERBOSE",
    "TILELANG_JIT_DIAGNOSTICS",
    "TILELANG_PASS_PROFILE",
    "TILELANG_PASS_PROFILE_THRESHOLD_MS",
    "TILELANG_PASS_DIFF",
    "TL_LOWER_TRACE",
    "TILELANG_ENABLE_DATA_RACE_CHECK",
)
FORWARDED = BUILD_SETTINGS + RUN_SETTINGS
_SKIPS_COMPILING = "TVM_COMPILE_FORCE_FALLBACK"  # its entries hold source, to be compiled at launch
CACHE_DIR = "TILELANG_CACHE_DIR"
_NODES_OWN = re.compile(
    r"_|PATH|HOME|USER|PWD|OLDPWD|SHLVL|HOSTNAME|TMPDIR|CC|CXX|CPATH|CPLUS_INCLUDE_PATH|GLIBC_TUNABLES|TQDM_DISABLE|\w+_NUM_THREADS"
    r"|(LD|RAY|TLPOOL|TILELANG|TVM|CUDA|ROCM|HIP|NVCC|CUTE_DSL|PYTORCH|TORCHINDUCTOR|KMP)_\w+|PYTHON\w+"
    r"|TL_\w+_PATH|TL_LOWER_TRACE\w*|PYTEST_CURRENT_TEST"
)
_TRACERS = {"get_pass_diff_mode": "install_pass_diff_hook", "get_lower_trace_mode": "lower_trace.enable"}
_cache: dict[str, str | None] = {}


def setting(name: str) -> str | None:
    """A variable as TileLang would read it here: set through `tilelang.env`, else in the environment."""
    table = getattr(
        sys.modules.get("tilelang.env"), "Environment", None
    )  # another thread may be importing it
    for variable in vars(table).values() if table else ():
        forced = upstream.get("_forced_value", variable) if getattr(variable, "key", None) == name else None
        if forced is not None:
            return json.dumps(dict(forced)) if isinstance(forced, Mapping) else str(forced)
    return os.environ.get(name)


def is_on(name: str) -> bool:
    return (setting(name) or "").lower() in ("1", "true", "yes", "on")


def forwarded() -> dict[str, str]:
    if is_on("TILELANG_DISABLE_CACHE"):
        raise SetupError(
            "TILELANG_DISABLE_CACHE is set, so TileLang would not use what tlpool builds. Unset it."
        )
    compile_timeout(settings := build_settings(FORWARDED))
    return settings


def build_settings(names: Sequence[str] = BUILD_SETTINGS) -> dict[str, str]:
    return {name: value for name in names if (value := setting(name)) is not None}


def portable(env: Mapping[str, str]) -> dict[str, str]:
    """Without the variables that describe a machine or a process, or that tlpool sets."""
    return {name: value for name, value in env.items() if not _NODES_OWN.fullmatch(name)}


def cache_roots() -> tuple[Path, ...]:
    """Where the imported TileLang looks. It expands no `~`, and read HOME when it was imported."""
    tilelang = sys.modules["tilelang"]
    named = os.fspath(tilelang.env.TILELANG_CACHE_DIR)
    if not known.is_between(tilelang.__version__, first="0.1.16"):
        return (Path(os.path.abspath(named)),)
    if not all(parts := named.split(os.pathsep)):
        raise SetupError(f"The cache directory {named!r} has an empty path in it.")
    return tuple(Path(os.path.abspath(part)) for part in parts)


def watch_cache(given: str | None, private: str | None = None) -> None:
    """Have `moved_cache` compare with this value of the variable. TileLang itself is kept to `private`."""
    _cache.update(given=given, private=private)
    if private:
        sys.modules["tilelang"].env.TILELANG_CACHE_DIR = private


def moved_cache() -> str | None:
    """Where the user's code has pointed TileLang's cache, as SGLang does when it is imported."""
    now = setting(CACHE_DIR)
    if now == _cache.get("private"):
        now = os.environ.get(CACHE_DIR)
    if now is None or now == _cache.get("given"):
        return None
    return os.pathsep.join(os.path.abspath(os.path.expanduser(root)) for root in now.split(os.pathsep))


def as_recorded(then: Mapping[str, str], now: Mapping[str, str]) -> dict[str, str]:
    """A recorded kernel is built as it would have been, and logged and timed as the caller asks."""
    return {name: value for name, value in then.items() if name in BUILD_SETTINGS} | {
        name: value for name, value in now.items() if name in RUN_SETTINGS
    }


def adopt(settings: Mapping[str, str], unset: Sequence[str] = ()) -> None:
    """In a worker's process: take the caller's settings in place of the node's."""
    for name in (*FORWARDED, *unset, _SKIPS_COMPILING):
        os.environ.pop(name, None)
    os.environ.update(settings)
    if "tilelang" not in sys.modules:
        return
    # TileLang acts on these three only while it is imported.
    upstream.patch("TILELANG_HIP_SAVE_TEMP_FILES", os.environ.get("TILELANG_HIP_SAVE_TEMP_FILES", "0"))
    for mode, enable in _TRACERS.items():
        if (is_wanted := upstream.get(mode, sys.modules["tilelang"].env)) and is_wanted():
            upstream.get(enable)()


def card_in_use() -> gpus.Profile | None:
    """None until the program has started CUDA, since asking sooner would spoil its forks."""
    cuda = sys.modules["torch"].cuda
    return gpus.find(cuda.get_device_name()) if cuda.is_initialized() else None


def nvcc_flags() -> list[list[str]]:
    """The words that go before and after nvcc's own. It keeps double quotes, and spaces inside them."""
    return [re.findall(r'(?:"[^"]*"|\S)+', os.environ.get(name, "")) for name in headers.NVCC_FLAGS]


def compile_timeout(settings: Mapping[str, str]) -> float | None:
    seconds = _number(_TIMEOUT, settings.get(_TIMEOUT, "").strip() or "0", float)
    if seconds < 0:
        raise SetupError(f"{_TIMEOUT} is {settings[_TIMEOUT]!r}. It must not be negative.")
    return seconds or None


def overrun(settings: Mapping[str, str]) -> str:
    return f"nvcc took over {compile_timeout(settings):g} s, which is what {_TIMEOUT} allows."


def is_overrun(error: str | None) -> bool:
    return _TIMEOUT in (error or "")


def cpu_limit(available: int | None) -> int | None:
    """The cores that TileLang's tuning limits allow, if any is set. A cluster has no `available`."""
    count, most, share = (
        _number(name, text, kind) if (text := setting(name)) else None
        for name, kind in (
            ("TILELANG_AUTO_TUNING_CPU_COUNTS", int),
            ("TILELANG_AUTO_TUNING_MAX_CPU_COUNT", int),
            ("TILELANG_AUTO_TUNING_CPU_UTILITIES", float),
        )
    )
    limits = [limit for limit in (count, most) if limit and limit > 0]
    if available and share is not None and not (count and count > 0):
        limits.append(max(1, available * share))
    return int(min(*limits, available or math.inf)) if limits else None


def _number(name: str, text: str, kind: type[float]) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if math.isfinite(number := kind(text)):
            return number
    raise SetupError(f"{name} is {text!r}. It must be a {'whole ' * (kind is int)}number.")
