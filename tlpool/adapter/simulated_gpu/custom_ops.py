"""Operators that were registered from Python run their real bodies, since those ask for kernels."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from tlpool.adapter.simulated_gpu import functions, operators

# The last of these that an operator has is the one that a GPU would run.
_BODIES = ("CompositeExplicitAutogradNonFunctional", "CompositeExplicitAutograd", "CUDA")
_BEFORE_THE_BODY = ("", "CompositeImplicitAutograd", "Autograd", "AutogradCUDA")

_ranks: dict[str, int] = {}


def install() -> None:
    stock = torch.library.Library.impl

    @functools.wraps(stock)
    def impl(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        library, op, kernel = (call.arguments[name] for name in ("self", "op_name", "fn"))
        key = call.arguments.get("dispatch_key") or library.dispatch_key
        is_python = callable(kernel) and kernel is not torch.library.fallthrough_kernel
        if is_python and library.ns not in ("aten", "prims"):
            if key in _BEFORE_THE_BODY:
                call.arguments["fn"] = functions.resuming(kernel)
            elif key in _BODIES:
                name = op if isinstance(op, str) else op.name()
                name = f"{library.ns}::{name.rpartition('::')[2]}"
                _note(name, _BODIES.index(key), kernel, call.arguments.get("with_keyset", False))
        return stock(*call.args, **call.kwargs)

    torch.library.Library.impl = impl


def _note(name: str, rank: int, kernel: Callable[..., Any], takes_keys: bool) -> None:
    if takes_keys:
        kernel = functools.partial(kernel, torch._C.DispatchKeySet(torch._C.DispatchKey.Meta))
    if rank >= _ranks.get(name, 0):
        _ranks[name], operators.bodies[name] = rank, functions.resuming(kernel)
