"""What a captured compile returns in place of a JITKernel."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from tilelang import JITKernel, TensorSupplyType, tvm
from tilelang.profiler import Profiler

from tlpool.adapter import upstream
from tlpool.adapter.simulated_gpu import invented, kernel_writes, memory, tensors, unsupported

_SET_BY_A_COMPILE = ("backend", "backend_context", "target_host", "verbose")


class StandIn:
    """Calling it gives tensors whose values are unknown. What only a compiled kernel knows fails by name."""

    latency: Any = None
    ref_latency: Any = None
    config: Any = None

    def __init__(self, inputs: dict[str, Any], on_use: Callable[[], None]) -> None:
        self.prim_func = inputs["func"]
        self.target = inputs["target"]
        self.execution_backend = inputs["execution_backend"]
        self.pass_configs = inputs["pass_configs"]
        self.compile_flags = inputs["compile_flags"]
        self.out_idx = output_indices(self.prim_func, inputs["out_idx"])
        self.note_use = on_use

    @functools.cached_property
    def params(self) -> Any:
        return upstream.get("extrac_params")(self.prim_func)

    def __call__(self, *args: Any, **_: Any) -> Any:
        self.note_use()
        positions = [index for index in range(len(self.prim_func.params)) if index not in self.out_idx]
        for position, arg in zip(positions, args, strict=False):
            its = tensors.allocation(arg)
            if its and (not its.contents or its.contents.is_blank or position in self._written):
                its.write(None)
        if not self.out_idx:
            return []
        sizes = self._sizes(args)
        outputs = [meta_tensor(self.params[index], sizes) for index in self.out_idx]
        devices = [arg.device for arg in args if isinstance(arg, torch.Tensor)]
        device = next(each for each in [*devices, self._own_device] if each != memory.META)
        for each in outputs:
            if isinstance(each, torch.Tensor) and set(devices) != {memory.META}:
                tensors.unknown(each, device)
        return outputs[0] if len(outputs) == 1 else outputs

    def __getattr__(self, name: str) -> Any:
        message = f"Under a GPU profile kernels are not compiled, so this one has no {name!r}."
        is_real = not name.startswith("_") and (hasattr(JITKernel, name) or name in _SET_BY_A_COMPILE)
        raise AttributeError(unsupported.note(message) if is_real else message)

    @functools.cached_property
    def _written(self) -> set[int]:
        return kernel_writes.written(self.prim_func)

    @property
    def _own_device(self) -> Any:
        kind = getattr(getattr(self.target, "kind", None), "name", self.target)
        return memory.CPU if kind in ("c", "llvm") else memory.state.current

    def _sizes(self, args: tuple[Any, ...]) -> dict[Any, Any]:
        """The value of each symbolic size that the arguments reveal."""
        func = self.prim_func
        inputs = [var for index, var in enumerate(func.params) if index not in self.out_idx]
        sizes = {}
        for var, arg in zip(inputs, args, strict=False):
            pairs = [(var, arg)]
            if var in func.buffer_map and isinstance(arg, torch.Tensor):
                pairs = list(zip(func.buffer_map[var].shape, arg.shape, strict=False))
            for size, value in pairs:
                if isinstance(size, tvm.tirx.Var) and isinstance(value, int):
                    sizes[size] = tvm.tirx.const(value, size.dtype)
        return sizes


class ProgramStandIn(StandIn):
    """A whole program also prints and times its kernels. It gets invented answers, and no file."""

    def get_profiler(self, tensor_supply_type: Any = TensorSupplyType.Auto) -> Any:
        return Profiler(self.params, self.out_idx, tensor_supply_type).with_default_adapter(self)

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        invented.note("a kernel's source")
        return "// Under a simulated GPU, kernels are not compiled.\n"

    def get_tuner_result(self) -> dict[str, Any]:
        return {"latency": self.latency, "config": self.config, "ref_latency": self.ref_latency}

    def update_tuner_result(self, latency: float, config: Any, ref_latency: float) -> "ProgramStandIn":
        self.latency, self.config, self.ref_latency = latency, config, ref_latency
        return self

    def run_once(self, func: Any = None) -> Any:
        return self.get_profiler().run_once(func)

    def __getattr__(self, name: str) -> Any:
        if name in ("adapter", "torch_function", "func"):
            return self
        if name in ("kernel_source", "host_source"):
            return self.get_kernel_source()
        if name in ("n_regs", "n_spills", "n_max_threads"):
            invented.note("a kernel's use of resources")
            return invented.number(invented.INTEGER)
        if name.startswith(("get_host", "show_", "export_", "print_")) and hasattr(JITKernel, name):
            return lambda *_, **__: self.get_kernel_source()
        return super().__getattr__(name)


class _Unsized:
    """An output whose shape the call did not reveal. Only using it is an error."""

    def __init__(self, size: Any) -> None:
        self._size = size

    def __getattr__(self, name: str) -> NoReturn:
        message = f"This output has no {name!r}: no argument of its call gives the size {self._size}."
        raise AttributeError(message if name.startswith("_") else unsupported.note(message))


def output_indices(func: Any, out_idx: Any) -> list[int]:
    indices = [out_idx] if isinstance(out_idx, int) else out_idx or []
    return [int(index) % len(func.params) for index in indices]


def meta_tensor(param: Any, sizes: dict[Any, Any]) -> Any:
    shape = []
    for size in param.shape:
        if not isinstance(size, int):
            known = tvm.arith.Analyzer().simplify(tvm.tirx.stmt_functor.substitute(size, sizes))
            if not isinstance(known, tvm.tirx.IntImm):
                return _Unsized(size)
            size = known.value
        shape.append(size)
    dtype = param.torch_dtype()
    if param.dtype.bits < 8 and shape:  # torch packs these
        shape[-1] = shape[-1] * param.dtype.bits * param.dtype.lanes // (8 * dtype.itemsize)
    return torch.empty(shape, dtype=dtype, device="meta")
