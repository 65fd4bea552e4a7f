"""torch's operators on simulated tensors: each gives shapes at once, and a recipe for its values."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map

from tlpool.adapter.simulated_gpu import (
    contents,
    data_dependent,
    generators,
    guesses,
    memory,
    native_ops,
    shapes,
)
from tlpool.adapter.simulated_gpu.contents import Operation, StorageContents, TensorView
from tlpool.adapter.simulated_gpu.memory import Allocation

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OVERWRITING = ("copy_", "fill_", "zero_", "uniform_", "normal_", "random_", "bernoulli_", "exponential_")
_PRODUCTS = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_int_mm": 0, "_scaled_mm": 0}  # the left operand
_UNMARKED_VIEWS = ("_unsafe_view", "set_", "resize_")
_TINY = 4096

# The Python function that does an operator's work on a GPU, by the operator's name.
bodies: dict[str, Callable[..., Any]] = {}


class _Traits(NamedTuple):
    name: str
    parameters: list[str]
    written: list[str]
    overwritten: list[str]  # those of them whose old values it does not read
    is_torchs: bool
    is_composite: bool
    is_view: bool
    is_random: bool
    needs_values: bool
    needs_only_shapes: bool


@functools.cache
def _traits(op: Any) -> _Traits:
    name, schema, tags = op.overloadpacket.__name__, op._schema, set(op.tags)
    written = [each for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    is_torchs = op.namespace in ("aten", "prims")
    return _Traits(
        name,
        [each.name for each in schema.arguments],
        [each.name for each in written],
        [each.name for each in written if each.is_out or name in _OVERWRITING],
        is_torchs,
        torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE),
        is_torchs and (op.is_view or torch.Tag.inplace_view in tags or name in _UNMARKED_VIEWS),
        torch.Tag.nondeterministic_seeded in tags and "attention" not in name,
        bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}) and name != "index",
        name.endswith("_like") or name.startswith("new_"),
    )


class Operators(_python_dispatch.TorchDispatchMode):  # type: ignore[misc]
    """It is on only during a call that involves a simulated tensor."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper would import all of Dynamo

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs)
        traits = _traits(op)
        with torch._C.DisableTorchFunction():
            tensors = list(tensors_in((*args, *kwargs.values())))
            device = args[1] if op is torch.ops.aten.to.device else kwargs.get("device")  # in inference mode
            is_simulated = any(each.is_meta for each in tensors) or device == memory.META
            if is_simulated and op.name() not in bodies:
                return _run(op, traits, args, kwargs, tensors)
        return (bodies[op.name()] if is_simulated else op)(*args, **kwargs)


_mode = Operators()


class OperatorScope:
    """Inside it, new meta tensors are simulated ones on `target`, or else beside the operator's inputs."""

    def __init__(self, target: Any = None, generator: Any = None) -> None:
        self._settings = target, generator

    def __enter__(self) -> None:
        self._before = memory.state.target, memory.state.generator
        memory.state.target, memory.state.generator = self._settings
        self._was_on = _mode in _python_dispatch._get_current_dispatch_mode_stack()
        if not self._was_on:
            _python_dispatch._push_mode(_mode)

    def __exit__(self, *_: object) -> None:
        memory.state.target, memory.state.generator = self._before
        if not self._was_on:
            _python_dispatch._pop_mode()


def tensors_in(values: Any) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, slice):
            yield from tensors_in((value.start, value.stop, value.step))


def _run(op: Any, traits: _Traits, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> Any:
    scope = OperatorScope(memory.state.target, memory.state.generator)
    if traits.is_composite:  # autograd takes these apart, unless it is off
        with scope:
            return op._op_dk(_COMPOSITE, *args, **kwargs)
    if traits.is_view:
        return _view(op, args, kwargs)
    if op in data_dependent.BY_MASK and (traits.name != "index" or any(map(data_dependent.is_mask, args[1]))):
        with scope:
            return data_dependent.BY_MASK[op](*args)
    device = memory.state.target or _device_of(tensors)
    named = dict(zip(traits.parameters, args, strict=False)) | kwargs
    written = list(tensors_in(named.get(name) for name in traits.written))
    if kwargs.get("device") == memory.CPU or any(not each.is_meta for each in written):
        return _to_real(op, traits, args, kwargs)
    if traits.needs_values and named.get("output_size") is None:
        return data_dependent.run(op, args, kwargs, device)

    meta_args, meta_kwargs = args, kwargs
    if any(not each.is_meta for each in tensors):
        meta_args, meta_kwargs = tree_map(_as_meta, (args, kwargs))
    is_plain = traits.is_torchs and traits.written in ([], ["self"])
    try:
        result = shapes.run(op, meta_args, meta_kwargs, is_plain)
    except NotImplementedError:  # it has no meta kernel
        if traits.is_torchs and not written and all(x.numel() <= contents.MAX_ELEMENTS for x in tensors):
            return data_dependent.run(op, args, kwargs, device)
        if traits.is_torchs and op._schema.returns:
            raise
        if (result := native_ops.results(op, named, tensors[0])) is NotImplemented:
            raise
    if device != memory.META:
        _fill(op, traits, named, (args, kwargs), written, result, device)
    return result


def _view(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    allocation = memory.of(args[0])
    size = args[0].untyped_storage().nbytes() if allocation else 0
    result = op(*args, **kwargs)
    if allocation and memory.of(args[0]) is allocation and args[0].untyped_storage().nbytes() != size:
        memory.mark(args[0].untyped_storage(), allocation.device)  # it was resized
    return result


def _device_of(tensors: list[Any]) -> Any:
    devices = [allocation.device for allocation in map(memory.of, tensors) if allocation]
    return next(
        (each for each in devices if each != memory.CPU), devices[0] if devices else memory.state.current
    )


def _as_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_meta and value.dim():  # a scalar may stay
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return value


def _to_real(op: Any, traits: _Traits, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result is in real memory."""
    if traits.needs_only_shapes:
        return op(*args, **kwargs)
    source = args[1] if traits.name == "copy_" else args[0]
    if traits.name in ("copy_", "_to_copy") and source.numel() > contents.MAX_ELEMENTS:
        memory.read(source)  # it stays untouched, and so takes no memory
        dtype = kwargs.get("dtype") or source.dtype
        return args[0] if traits.name == "copy_" else torch.empty_like(source, dtype=dtype, device="cpu")
    return data_dependent.on_the_cpu(op, args, kwargs)[0]


def _fill(
    op: Any, traits: _Traits, named: dict[str, Any], call: Any, written: list[Any], result: Any, device: Any
) -> None:
    """Say what the written tensors and the new ones hold."""
    new = [
        (position, each)
        for position, each in enumerate([result] if isinstance(result, torch.Tensor) else tree_leaves(result))
        if isinstance(each, torch.Tensor) and each.is_meta and each.layout is torch.strided
        if not memory.of(each) and not any(each is other for other in written)
    ]
    changed = {allocation: each for each in written if each.numel() and (allocation := memory.of(each))}
    outputs = [*changed.values(), *(each for _, each in new)]
    if traits.is_torchs and "empty" in traits.name:
        for _, each in new:
            memory.mark(each.untyped_storage(), device, _blank(each))
        return
    function, is_exact = op, True
    if traits.is_random and outputs:
        place = next(iter(changed)).device if changed else device
        function, is_exact = generators.replacement(op, named, outputs[0], place)
    operation = None
    if traits.is_torchs and all(_elements(each) <= contents.MAX_ELEMENTS for each in outputs):
        with contextlib.suppress(LookupError):
            operation, has_exact_inputs = _put_off(function, traits, named, call, changed, new)
            is_exact &= has_exact_inputs
    guess = guesses.of_result(traits.name, call[0]) if operation is None and traits.is_torchs else None
    allocations = [*changed, *(memory.mark(each.untyped_storage(), device) for _, each in new)]
    for allocation, each in zip(allocations, outputs, strict=True):
        size = each.untyped_storage().nbytes()
        allocation.write(StorageContents(size, operation=operation, is_exact=is_exact) if operation else None)
        allocation.guess = guess


def _put_off(
    function: Any,
    traits: _Traits,
    named: dict[str, Any],
    call: Any,
    changed: dict[Allocation, Any],
    new: list[tuple[int, Any]],
) -> tuple[Operation, bool]:
    """Raises LookupError if an input is unknown, or if the values would cost too much."""
    uses = collections.Counter(map(id, tensors_in(named.values())))  # `out=x` may also be an input
    ignored = [x for x in tensors_in(named.get(name) for name in traits.overwritten) if uses[id(x)] == 1]
    blanks = {memory.of(each): _blank(each) for each in ignored if each.numel() == _elements(each)}
    cost, reads_empty_memory = 0, False

    def viewed(value: Any) -> Any:
        nonlocal cost, reads_empty_memory
        if isinstance(value, list | tuple):
            return [viewed(each) for each in value]
        if not isinstance(value, torch.Tensor):
            return memory.CPU if isinstance(value, torch.device) else value
        cost += value.numel() if traits.name not in ("index", "index_select", "embedding") else 0
        if not value.is_meta:
            view = contents.snapshot(value)
        elif traits.needs_only_shapes or not value.numel():
            view = TensorView(StorageContents(_size(value)), value.dtype, value.shape, value.stride(), 0)
        else:
            allocation = memory.of(value)
            is_ignored = allocation in blanks and any(value is each for each in ignored)
            held = blanks[allocation] if is_ignored else allocation and allocation.contents
            reads_empty_memory |= bool(held and held.is_blank and allocation not in changed)
            view = TensorView.of(value, held) if held and _elements(value) <= contents.MAX_ELEMENTS else None
        if view is None:
            raise LookupError
        return view

    arguments = viewed(call[0]), {name: viewed(value) for name, value in call[1].items()}
    written = [blanks.get(allocation) or allocation.contents for allocation in changed]
    cost += sum(each.numel() for _, each in new)
    if new and traits.name in _PRODUCTS:
        cost += new[0][1].numel() * call[0][_PRODUCTS[traits.name]].shape[-1]
    elif new and ("conv" in traits.name or "attention" in traits.name):
        cost *= 256
    layouts = [(position, TensorView.of(each, _blank(each))) for position, each in new]
    operation = Operation(function, arguments, list(filter(None, written)), layouts, cost)
    is_exact = not reads_empty_memory and all(each.is_exact for each in operation.inputs)
    outputs = [*changed.values(), *(each for _, each in new)]
    may_give_a_size = all(not each.is_floating_point() or _elements(each) <= _TINY for each in outputs)
    if None in written or not operation.is_worth_keeping(may_compute=may_give_a_size):
        raise LookupError
    return operation, is_exact


def _blank(tensor: Any) -> StorageContents:
    return StorageContents(tensor.untyped_storage().nbytes())


def _elements(tensor: Any) -> int:
    """In its whole storage."""
    return int(tensor.untyped_storage().nbytes() // tensor.element_size())


def _size(tensor: Any) -> int:
    """The bytes from its first element to its last."""
    span = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((span + 1) * tensor.element_size()) if tensor.numel() else 0
