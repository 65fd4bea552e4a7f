"""torch's compilers are off, so that a compiled function runs as it is written."""

import functools
import gc
import types
from typing import Any

import torch


def install() -> None:
    spare_dynamo()
    torch.compile = functools.wraps(torch.compile)(_compile)
    torch.jit._state.disable()


def _compile(model: Any = None, **_: Any) -> Any:
    return _compile if model is None else model


@functools.cache
def spare_dynamo() -> None:
    """torch hides its meta kernels from Dynamo with a wrapper whose first call imports it, for seconds."""
    wrapper = torch._disable_dynamo(_compile).__code__
    for each in gc.get_referrers(wrapper):
        if isinstance(each, types.FunctionType) and (hidden := vars(each).get("__wrapped__")):
            setattr(hidden, "__dynamo_disable", hidden)
    torch._disable_dynamo = lambda fn=None, recursive=True: _compile(fn)
