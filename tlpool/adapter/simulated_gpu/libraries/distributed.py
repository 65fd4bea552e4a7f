"""torch.distributed with no NCCL: ranks meet through Gloo on loopback, and no simulated tensor is sent."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from tlpool.adapter.simulated_gpu import imports, tensors

_COLLECTIVE = re.compile(r"_?(all_?)?(reduce|gather|to_?all|broadcast|scatter|send|recv)\w*")


def install() -> None:
    if not torch.distributed.is_available():
        return
    c10d = torch.distributed.distributed_c10d
    c10d._new_process_group_helper = _through_gloo(c10d._new_process_group_helper)
    torch.distributed.init_process_group = c10d.init_process_group = _unbound(c10d.init_process_group)
    torch.distributed.is_nccl_available = lambda: True
    group = torch.distributed.ProcessGroup
    for name in filter(_COLLECTIVE.fullmatch, list(vars(group))):
        setattr(group, name, _skipping_simulated(getattr(group, name), writes=name != "send"))
    group.barrier = _on_the_cpu(group.barrier)
    imports.after_import("torch.nn.parallel.distributed", _skip_gradient_exchange)


def _through_gloo(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_group(*args: Any, **kwargs: Any) -> Any:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # Gloo would listen on the host name's address
        call = inspect.signature(make).bind(*args, **kwargs)
        backend = call.arguments["backend"]
        if "nccl" not in backend and backend != "undefined":
            return make(*args, **kwargs)
        call.arguments["backend"] = torch.distributed.Backend.GLOO
        for of_nccl in ("backend_options", "pg_options", "device_id"):
            call.arguments.pop(of_nccl, None)
        group, store = make(*call.args, **call.kwargs)
        if store is not None:  # this rank is a member, and `get_backend` must give what it asked for
            torch.distributed.distributed_c10d._world.pg_map[group] = (backend, store)
        return group, store

    return make_group


def _unbound(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def init_process_group(backend: Any = None, *args: Any, device_id: Any = None, **kwargs: Any) -> None:
        init(backend or (None if device_id is None else "nccl"), *args, **kwargs)

    return init_process_group


def _on_the_cpu(barrier: Callable[..., Any]) -> Callable[..., Any]:
    def meet(group: Any, *args: Any, **kwargs: Any) -> Any:
        for options in (*args, *kwargs.values()):
            if isinstance(options, torch.distributed.distributed_c10d.BarrierOptions):
                options.device, options.device_ids = torch.device("cpu"), []
        return barrier(group, *args, **kwargs)

    return meet


def _skipping_simulated(collective: Callable[..., Any], writes: bool) -> Callable[..., Any]:
    def run(group: Any, *args: Any, **kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        if not any(map(tensors.is_simulated, tree_leaves(given))):
            return collective(group, *args, **kwargs)
        outputs = tree_leaves(given[0])  # in each of ProcessGroup's collectives
        for tensor in filter(tensors.is_simulated, outputs if writes else []):
            tensors.forget(tensor)
        done = torch.futures.Future()
        done.set_result(outputs)
        return torch._C._distributed_c10d._create_work_from_future(done)

    return run


def _skip_gradient_exchange(module: Any) -> None:
    """DistributedDataParallel exchanges tensors in C++. With simulated ones it only calls its module."""
    parallel = module.DistributedDataParallel
    stock_init, stock_forward = parallel.__init__, parallel.forward

    @functools.wraps(stock_init)
    def init(self: Any, module: Any, *args: Any, **kwargs: Any) -> None:
        if not any(map(tensors.is_simulated, module.parameters())):
            return stock_init(self, module, *args, **kwargs)  # type: ignore[no-any-return]
        torch.nn.Module.__init__(self)
        self.module, self.reducer = module, None
        self.require_backward_grad_sync, self._use_python_reducer = True, False

    @functools.wraps(stock_forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "reducer", True) is None:
            return self.module(*args, **kwargs)
        return stock_forward(self, *args, **kwargs)

    parallel.__init__, parallel.forward = init, forward
