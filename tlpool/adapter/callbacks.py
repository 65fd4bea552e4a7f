"""Callbacks that a user registers with TileLang. They change a binary and not its key."""

import sys
from typing import Any

from tlpool.adapter import upstream
from tlpool.adapter.user_code import fingerprint
from tlpool.core.build_context import UNKNOWN

_POSTPROCESSORS = tuple(f"tilelang_callback_{name}_postproc" for name in ("cuda", "hip", "c_host", "cutedsl"))
COMPILERS = ("tilelang_callback_cuda_compile", "tilelang_callback_hip_compile")
_stock: dict[str, int | None] = {}
_functions: dict[str, Any] = {}


def remember_stock() -> None:
    """Note TileLang's own compile callbacks, before any user code runs, and from now on the user's."""
    _stock.update({name: _handle(name) for name in COMPILERS})
    upstream.patch("_register_global_func", _register)


def _register(stock: Any, name: str, function: Any, override: bool) -> Any:
    result = stock(name, function, override)
    _functions[name] = function  # TVM's registry does not give a Python function back
    return result


def registered() -> tuple[str, ...]:
    if "tvm_ffi" not in sys.modules:
        return ()
    return tuple(name for name in (*_POSTPROCESSORS, *_stock) if _handle(name) != _stock.get(name))


def digests() -> dict[str, str]:
    """A callback often swaps in source from a file, so the files that it names count too."""
    return {
        name: fingerprint.of(_functions[name], files=True) if name in _functions else UNKNOWN
        for name in registered()
    }


def _handle(name: str) -> int | None:
    function = sys.modules["tvm_ffi"].get_global_func(name, allow_missing=True)
    return None if function is None else int(function.__chandle__())
