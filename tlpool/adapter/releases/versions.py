"""What tlpool does differently from one release to another, in a process that has imported TileLang."""

import ast
import contextlib
import dataclasses
import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tilelang

from tlpool.adapter import upstream
from tlpool.adapter.releases import known

_as_written: dict[int, tuple[list[int], list[int]]] = {}


def other_out_idx(func: Any, out_idx: Any) -> list[list[int]]:
    """What `out_idx` would be if the program's calls came in another order.

    Before 0.1.16, TileLang rewrites a jit function's own list when it loads the first kernel, so that
    [-1] is in that kernel's key and [2] in every later one's.
    """
    may_rewrite = _is_until("0.1.15") or not known.release(tilelang.__version__)  # a spare copy does no harm
    if not may_rewrite or not isinstance(out_idx, list) or "tilelang_out_idx" in func.attrs:
        return []
    if any(index < 0 for index in out_idx):
        _as_written[id(out_idx)] = out_idx, list(out_idx)  # holding the list keeps its id its own
    _, written = _as_written.get(id(out_idx), (None, out_idx))
    rewritten = [index + len(func.params) if index < 0 else index for index in written]
    return [form for form in (written, rewritten) if form != out_idx]


def other_tuner_keys(tuner: Any, func: Any, make_key: Callable[[], str]) -> list[str]:
    """From 0.1.13 on, `out_idx` is in a tuner's key too, so a function's later calls may have another."""
    given, keys = tuner.compile_args, set()
    for form in other_out_idx(func, given.out_idx):
        tuner.compile_args = dataclasses.replace(given, out_idx=form)
        keys.add(make_key())
    tuner.compile_args = given
    return sorted(keys - {make_key()})


def tuner_holds_a_lock() -> bool:
    """Whether `@autotune` compiles one config at a time, however many threads it has."""
    return known.is_between(tilelang.__version__, "0.1.13", "0.1.15")


def target_from(text: str) -> Any:
    """What prints as this text. Before 0.1.14, a host target is keyed as it was given: a name or a dict."""
    if text.startswith('{"'):
        return tilelang.tvm.target.Target(json.loads(text))
    return ast.literal_eval(text) if text.startswith("{") else text


def staging_in(root: Path) -> contextlib.ExitStack:
    """Before 0.1.14, files are renamed out of one folder, which must be on their file system."""
    return upstream.patch("Environment.TILELANG_TMP_DIR", str(root / "tmp"))


def save_again(cache: Any, key: str, kernel: Any) -> None:
    """`cached` only logs a failure to save. From 0.1.16 on, there is a way that raises it."""
    if publish := upstream.get("_publish_kernel_to_disk", cache):
        publish(key, kernel)


def load_entry(cache: Any, key: str, entry: Path, **options: Any) -> Any:
    if load := upstream.get("load_published_entry", cache):
        return load(key, str(entry), **options)
    # Before 0.1.16, TileLang's loader reads only its own cache, and deletes an entry that it fails to load.
    source, params = upstream.get("CachedTextSource"), (entry / cache.params_path).read_bytes()
    from_json = upstream.get("load_kernel_params")
    del options["verbose"]
    return upstream.get("_build_kernel", cache)(
        host_kernel_source=source(path=str(entry / cache.host_kernel_path)),
        device_kernel_source=source(path=str(entry / cache.device_kernel_path)),
        kernel_lib_path=str(entry / cache.kernel_lib_path),
        kernel_params=from_json(params.decode()) if from_json else pickle.loads(params),
        **options,
    )


def config_keywords(config: dict[str, Any]) -> dict[str, Any]:
    """An `@autotune` config as the tuner's compile function takes it."""
    if "pass_configs" not in config:
        return config
    renamed = upstream.get("_PASS_CONFIGS_KEY") or "pass_configs"
    return {renamed if name == "pass_configs" else name: value for name, value in config.items()}


def flush_l2(buffer: Any) -> None:
    """As the release's own timer does."""
    (upstream.get("_flush_cache") or type(buffer).zero_)(buffer)


def rewriters_file_name(file: str) -> str:
    """How TileLang's rewriter names a kernel's file in the code that it makes."""
    return Path(file).name if _is_until("0.1.12") else str(Path(file).absolute())


def is_launch(value: Any) -> bool:
    """Whether the rewriter takes `with value(...)` for a kernel's launch."""
    if is_factory := upstream.get("is_kernel_launch_factory"):
        return bool(is_factory(value))
    return value is tilelang.language.Kernel or value is tilelang.language.ClusterKernel


def _is_until(last: str) -> bool:
    return known.is_between(tilelang.__version__, last=last)
