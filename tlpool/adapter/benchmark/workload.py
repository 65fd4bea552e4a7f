"""A kernel's inputs, and what the reference makes of them."""

import inspect
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy
import torch
from tilelang.engine.param import KernelParam
from tilelang.utils.tensor import TensorSupplyType, get_tensor_supply

from tlpool.adapter import upstream
from tlpool.adapter.benchmark import comparison
from tlpool.adapter.simulated_gpu import stand_in
from tlpool.core.measurement import MAX_TENSOR_BYTES

SEED = 0


@dataclass(frozen=True)
class Recipe:
    """How a case's kernels are fed and judged."""

    given: Mapping[str, Any]  # the job's arguments by name; tensors are meta tensors
    reference: Callable[..., Any] | None
    supplier: Callable[..., Any] | None
    tolerance: comparison.Tolerance
    supply_type: Any = TensorSupplyType.Auto
    judge: Callable[..., Any] | None = None  # the user's own comparison


def signature(kernel: Any) -> str:
    """Kernels that agree in this share their inputs."""
    return str([_input_params(kernel), kernel.adapter.result_idx])


def outline(func: Any, out_idx: Any) -> Any:
    """As much of a kernel as its inputs depend on."""
    adapter = SimpleNamespace(result_idx=stand_in.output_indices(func, out_idx))
    return SimpleNamespace(prim_func=func, params=upstream.get("extrac_params")(func), adapter=adapter)


def require_data(source: str, values: list[Any]) -> None:
    if any(isinstance(value, torch.Tensor) and value.is_meta for value in values):
        raise ValueError(
            f"{source} a meta tensor, which has no data. A job's arguments are only described, and so is "
            f"what its function holds beyond {MAX_TENSOR_BYTES >> 20} MiB. Give real tensors through "
            "`inputs` or `reference`."
        )


class Workload:
    def __init__(self, recipe: Recipe, kernel: Any, device: str) -> None:
        self._recipe = recipe
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(SEED)
        params = _input_params(kernel)
        with torch.device(device):
            if recipe.supplier:
                supplied = _listed(recipe.supplier(list(params.values())))
            else:
                supplied = [self._generate(name, param) for name, param in params.items()]
        if len(supplied) != len(params):
            raise ValueError(f"The supplier gave {len(supplied)} inputs, and the kernel takes {len(params)}.")
        require_data("The supplier gave", supplied)
        supplied = [value.to(device) if isinstance(value, torch.Tensor) else value for value in supplied]
        self._names = list(params)
        self._pristine = [_copy(value) for value in supplied]
        self.inputs = [_copy(value) for value in supplied]

        self.expected: list[Any] = []
        self._expected_writes: dict[int, Any] = {}
        if recipe.reference:
            theirs = [_copy(value) for value in supplied]
            taken = _arity(recipe.reference, len(theirs))
            self.expected = _listed(recipe.reference(*theirs[:taken]))
            require_data("The reference gave", self.expected)
            self._expected_writes = {index: theirs[index] for index in self._changed(theirs)}
            if all(value is None for value in self.expected) and not self._expected_writes:
                raise ValueError("The reference returns nothing and writes to no argument.")

    def written(self) -> list[int]:
        return self._changed(self.inputs)

    def restore(self, indices: list[int]) -> None:
        for index in indices:
            self.inputs[index].copy_(self._pristine[index])

    def flaw(self, returned: Any, written: list[int]) -> str | None:
        """What is wrong after one launch from the pristine inputs."""
        if self._recipe.reference is None:
            return None
        outputs = [(f"Output {number}", got, None) for number, got in enumerate(_listed(returned))]
        expected = self.expected
        if not outputs and self._expected_writes:
            expected = []  # an in-place operation also returns its argument
        elif not outputs:
            outputs = [self._argument(index) for index in written[-len(expected) :]]
            if len(outputs) < len(expected):
                return f"Output is unwritten: the kernel wrote {len(outputs)} of {len(expected)} tensors."
        if len(outputs) != len(expected):
            return f"The kernel gives {len(outputs)} outputs, and the reference {len(expected)}."
        if not self._recipe.judge or not outputs:  # a judge expects the outputs alone, if there are any
            outputs += map(self._argument, self._expected_writes)
            expected = [*expected, *self._expected_writes.values()]
        if self._recipe.judge:
            return self._judged([got for _, got, _ in outputs], expected)
        for (name, got, before), want in zip(outputs, expected, strict=True):
            # As in TileLang, None from the reference leaves an output unchecked.
            if want is not None and (
                found := comparison.flaw(name, got, want, self._recipe.tolerance, before)
            ):
                return found
        return None

    def _judged(self, outputs: list[Any], expected: list[Any]) -> str | None:
        assert self._recipe.judge is not None
        try:
            self._recipe.judge(outputs, [_copy(value) for value in expected])
        except AssertionError as error:
            return f"The kernel's manual_check_prog rejects the output.\n{error}".strip()
        return None

    def _argument(self, index: int) -> tuple[str, Any, Any]:
        return f"Argument {self._names[index]}", self.inputs[index], self._pristine[index]

    def _changed(self, values: list[Any]) -> list[int]:
        return [
            index
            for index, (now, before) in enumerate(zip(values, self._pristine, strict=True))
            if isinstance(now, torch.Tensor) and not comparison.same_bits(now, before)
        ]

    def _generate(self, name: str, param: Any) -> Any:
        given: Any = self._recipe.given.get(name)
        if not param.shape and isinstance(given, int | float):
            return given
        described = isinstance(given, torch.Tensor)
        shape = list(given.shape if described else param.shape)
        if not shape or not all(isinstance(size, int) for size in shape):
            what = f"has the symbolic shape {shape}" if shape else "is a scalar"
            raise ValueError(f"The parameter {name} {what}, so it cannot be made up. Give `inputs`.")
        if param.dtype.bits < 8 and not param.is_boolean():  # torch packs these
            like = given if described else stand_in.meta_tensor(param, {})
            size = [*like.shape[:-1], like.shape[-1] * param.torch_dtype().itemsize]
            return torch.randint(256, size, dtype=torch.uint8).view(param.torch_dtype())
        tensor = get_tensor_supply(self._recipe.supply_type)(KernelParam(param.dtype, shape))
        return _with_strides(tensor, given.stride()) if described else tensor


def _input_params(kernel: Any) -> dict[str, Any]:
    func = kernel.prim_func
    params: dict[str, Any] = {}
    for index, (var, param) in enumerate(zip(func.params, kernel.params, strict=True)):
        if index not in kernel.adapter.result_idx:
            name = str(func.buffer_map.get(var, var).name)
            params[f"{name} {index}" if name in params else name] = param
    return params


def _arity(reference: Callable[..., Any], offered: int) -> int:
    """A reference need not take the outputs that the kernel is passed."""
    try:
        parameters = inspect.signature(reference).parameters.values()
    except (TypeError, ValueError):
        return offered
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return offered
    return sum(each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD) for each in parameters)


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def _copy(value: Any) -> Any:
    return _with_strides(value.detach(), value.stride()) if isinstance(value, torch.Tensor) else value


def _with_strides(tensor: Any, strides: tuple[int, ...]) -> Any:
    """A copy. `clone` would close the gaps of a sliced tensor, whose strides the kernel may fix."""
    if 0 in strides:
        return tensor.clone()
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
