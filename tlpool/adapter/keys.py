"""Between a call of TileLang's cache and a `Request`, both ways. TileLang computes every key."""

import copy
import functools
import json
import os
import platform
import threading
import zlib
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import msgspec
import tilelang
from tilelang import tvm

from tlpool.adapter import callbacks, context, kernel_files, toolchain, upstream
from tlpool.adapter.releases import stored_tir, versions
from tlpool.core.request import Request
from tlpool.results import Param

Keyed = tuple[str, dict[str, Any]]  # a key, and the inputs that it was made from

stock_cached = upstream.get("KernelCache.cached")
listeners: list[Callable[[Keyed], None]] = []  # hear of each key that TileLang is about to look up
_probing: ContextVar[bool] = ContextVar("probing", default=False)
_routing = threading.Lock()


class _KeyFound(Exception):
    """Leaves `cached` as soon as it has the key."""


class _Repr(str):
    def __repr__(self) -> str:
        return str(self)


class _Printed:
    """A PrimFunc that keeps the text which TileLang hashes, to save printing it twice."""

    def __init__(self, func: Any) -> None:
        self._func = func
        self.text = ""

    def script(self, *args: Any, **kwargs: Any) -> str:
        self.text = self.text or self._func.script(*args, **kwargs)
        return self.text

    def __getattr__(self, name: str) -> Any:
        return getattr(self._func, name)


@functools.cache
def install() -> None:
    upstream.patch("KernelCache._generate_key", _generate_key)


def probe(call: Callable[[], object]) -> Keyed | None:
    """Run a call as far as its first key. None if it returned without making one."""
    install()
    token = _probing.set(True)
    try:
        call()
    except _KeyFound as keyed:
        return keyed.args[0], keyed.args[1]
    finally:
        _probing.reset(token)
    return None


def key_of(cache: Any, *args: Any, **kwargs: Any) -> Keyed:
    """What `cache.cached(...)` would look up."""
    if keyed := probe(lambda: stock_cached(cache, *args, **kwargs)):
        return keyed
    raise RuntimeError("TileLang compiled without making a key. This version of it is not supported.")


def _generate_key(stock: Any, cache: Any, /, *args: Any, **inputs: Any) -> str:
    if args or not inputs.keys() >= {"func", "out_idx", "target", "pass_configs"}:  # a library's own call
        return str(stock(cache, *args, **inputs))
    func = _Printed(inputs["func"])
    key: str = stock(cache, **{**inputs, "func": func})
    aliases = [
        stock(cache, **{**inputs, "func": func, "out_idx": form})
        for form in versions.other_out_idx(inputs["func"], inputs["out_idx"])
    ]
    inputs.update(script=func.text, aliases=tuple(aliases))
    kernel_files.note(key, inputs["func"])
    if _probing.get():
        raise _KeyFound(key, inputs)
    for listener in listeners:
        listener((key, inputs))
    return key


def entry_of(key: str) -> str:
    return toolchain.entry_path(tilelang.__version__, platform.machine(), key)


def to_request(key: str, inputs: dict[str, Any]) -> Request:
    func = inputs["func"]
    options = json.loads(json.dumps([inputs[name] for name in ("out_idx", "pass_configs", "compile_flags")]))
    request = Request(
        key=key,
        entry=entry_of(key),
        name=_text(func.attrs["global_symbol"]),
        params=tuple(_param(func.buffer_map.get(var), var) for var in func.params),
        tir=zlib.compress(tvm.ir.save_json(func).encode(), 1),
        target=_text(inputs["target"]),
        target_host=_text(inputs["target_host"]) if inputs["target_host"] else None,
        backend=inputs["execution_backend"],
        out_idx=options[0],
        pass_configs=options[1],
        compile_flags=options[2],
        extra_args=tuple(map(repr, inputs["args"])),
        toolchain=inputs.get("toolchain") or {},
        callbacks=callbacks.registered(),
        script=zlib.compress(inputs["script"].encode(), 1),
        aliases=inputs["aliases"],
    )
    return msgspec.structs.replace(request, context=context.of(request, os.environ, callbacks.digests()))


def to_call(request: Request) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A cache, and the arguments for its `cached` that ask for this request again."""
    caller = threading.get_ident()

    def route(stock: Any, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (cache, args, kwargs) if threading.get_ident() == caller else stock(cache, *args, **kwargs)

    with _routing, upstream.patch("KernelCache.cached", route):
        call: tuple[Any, tuple[Any, ...], dict[str, Any]] = upstream.get("cache.cached")(
            stored_tir.load(zlib.decompress(request.tir).decode()),
            copy.copy(request.out_idx),
            *map(_Repr, request.extra_args),
            target=versions.target_from(request.target),
            target_host=request.target_host and versions.target_from(request.target_host),
            execution_backend=request.backend,
            pass_configs=request.pass_configs,
            compile_flags=request.compile_flags,
        )
    return call


def load(request: Request, entry: Path) -> Any:
    """The kernel in that entry, wherever TileLang's own cache is. It never compiles."""
    cache, (func, out_idx, *_), options = to_call(request)
    return versions.load_entry(cache, request.key, entry, func=func, out_idx=out_idx, **options)


def _param(buffer: Any, var: Any) -> Param:
    if buffer is None:
        return Param(_text(var.dtype), ())
    shape = (size.value if isinstance(size, tvm.tirx.IntImm) else _text(size) for size in buffer.shape)
    return Param(_text(buffer.dtype), tuple(shape))


def _text(value: Any) -> str:
    """A plain str. `str()` may give one of TVM's subclasses, which cannot be stored."""
    return "".join(f"{value}")
