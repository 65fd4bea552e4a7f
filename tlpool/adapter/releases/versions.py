"""Where the supported versions of TileLang differ. Each is told by its features, not by its number."""

import ast
import json
import pickle
import pkgutil
from pathlib import Path
from typing import Any

from tlpool.core.request import Request
from tlpool.errors import SetupError

SUPPORTED = ("0.1.12", "0.1.16")

_CACHE = "tilelang.cache.kernel_cache:KernelCache"
_TUNER = "tilelang.autotuner.tuner"
_HOOKED = (
    *(f"{_CACHE}.{name}" for name in ("cached", "_generate_key", "_get_cache_namespace", "cache_root_dir")),
    *(f"{_TUNER}:AutoTuner.{name}" for name in ("run", "_ensure_jit_functions", "_load_result_from_disk")),
    f"{_TUNER}:compile_grouped_unit_tvm_ffi",
    "tilelang.cache:_resolve_cache_dispatch",
    "tilelang.jit:JITImpl.__post_init__",
    "tilelang.jit:JITKernel._compile_and_create_adapter",
    "tilelang.language.eager.builder:JITFunc.get_tir",
    "tilelang.language.eager.builder:JITFunc._is_lazy_style",
    "tilelang.backend.target:auto_detect_target",
    "tilelang.engine.lower:extrac_params",
    "tilelang.carver.arch.driver.cuda_driver:get_device_attribute",
    "tilelang.jit.adapter.base:BaseKernelAdapter",
    "tvm.tirx:PrimFunc",
)

_as_written: dict[int, tuple[list[int], list[int]]] = {}


def require_hooks() -> None:
    """Setting a hook that TileLang no longer calls would fail silently, so look for each first."""
    import tilelang

    for name in _HOOKED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise SetupError(
                f"tlpool does not support TileLang {tilelang.__version__}, which has no {name}. "
                f"Install TileLang {' or '.join(SUPPORTED)}."
            ) from None


def cache_for(request: Request) -> tuple[Any, dict[str, Any]]:
    """The cache that serves a request, and the keywords of its `cached` that name the target."""
    from tilelang.cache import _resolve_cache_dispatch as resolve

    target, host = _target(request.target), request.target_host and _target(request.target_host)
    if not _is_old():
        cache, context, verbose = resolve(target, host, request.backend, None)
        return cache, {"backend_context": context, "verbose": verbose}
    cache, target, backend, verbose = resolve(target, request.backend, None)
    return cache, {"target": target, "target_host": host, "execution_backend": backend, "verbose": verbose}


def other_out_idx(func: Any, out_idx: Any) -> list[list[int]]:
    """What `out_idx` would be if the program's calls came in another order.

    0.1.12 rewrites a jit function's own list when it loads the first kernel, so that [-1] is in that
    kernel's key and [2] in every later one's.
    """
    if not _is_old() or not isinstance(out_idx, list) or "tilelang_out_idx" in func.attrs:
        return []
    if any(index < 0 for index in out_idx):
        _as_written[id(out_idx)] = out_idx, list(out_idx)  # holding the list keeps its id its own
    _, written = _as_written.get(id(out_idx), (None, out_idx))
    rewritten = [index + len(func.params) if index < 0 else index for index in written]
    return [form for form in (written, rewritten) if form != out_idx]


def use_cache(root: Path) -> None:
    from tilelang import env

    env.TILELANG_CACHE_DIR = str(root)
    if hasattr(type(env), "TILELANG_TMP_DIR"):  # files are renamed out of it, so it must be near
        env.TILELANG_TMP_DIR = str(root / "tmp")


def save_or_raise(cache: Any, key: str, kernel: Any) -> None:
    """`cached` only logs a failure to save."""
    if not hasattr(cache, "_publish_kernel_to_disk"):
        raise RuntimeError("TileLang compiled the kernel and could not save it. The job's log says why.")
    cache._publish_kernel_to_disk(key, kernel)


def load_entry(cache: Any, key: str, entry: Path, **options: Any) -> Any:
    if hasattr(cache, "load_published_entry"):
        return cache.load_published_entry(key, str(entry), **options)
    # 0.1.12's own loader reads only its own cache, and deletes an entry that it fails to load.
    from tilelang.jit.adapter.base import CachedTextSource

    del options["verbose"]
    return cache._build_kernel(
        host_kernel_source=CachedTextSource(path=str(entry / cache.host_kernel_path)),
        device_kernel_source=CachedTextSource(path=str(entry / cache.device_kernel_path)),
        kernel_lib_path=str(entry / cache.kernel_lib_path),
        kernel_params=pickle.loads((entry / cache.params_path).read_bytes()),
        **options,
    )


def config_keywords(config: dict[str, Any]) -> dict[str, Any]:
    """An `@autotune` config as the tuner's compile function takes it."""
    renamed = getattr(pkgutil.resolve_name(_TUNER), "_PASS_CONFIGS_KEY", "pass_configs")
    return {renamed if name == "pass_configs" else name: value for name, value in config.items()}


def _is_old() -> bool:
    return not hasattr(pkgutil.resolve_name(_CACHE), "lookup")


def _target(text: str) -> Any:
    """What prints as this text. 0.1.12 keys on a host target as the user gave it: a name or a dict."""
    from tvm.target import Target

    if text.startswith('{"'):
        return Target(json.loads(text))
    return ast.literal_eval(text) if text.startswith("{") else text
