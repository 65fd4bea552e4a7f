"""The values in a simulated tensor's memory. They are computed on the CPU, and only if they are read.

Until then each is a recipe: an operation, and the contents that its inputs had when it was called.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

MAX_ELEMENTS = 1 << 24  # of one tensor
_MAX_COST = 1 << 28  # elements handled on the longest way to a value, which is about a second
_MAX_DEPTH = 50
_CHEAP = 1 << 22
_MAX_HELD_BYTES = 512 << 20
_ALWAYS_HELD_BYTES = 16 << 10

_held_bytes = 0


class StorageContents:
    """Of a whole storage, at one moment. With neither data nor an operation, it is all zeros."""

    def __init__(
        self, size: int, data: Any = None, operation: "Operation | None" = None, is_exact: bool = True
    ) -> None:
        self.size, self._operation = size, operation
        self._data: Any = None
        self.is_exact = is_exact  # False if it rests on random numbers that a GPU would not have drawn
        self.is_blank = data is None and operation is None
        self.readers = 0
        self._slot = operation.add_slot() if operation else 0
        self._has_failed = False
        self._hold(data)

    @property
    def cost(self) -> int:
        return self._operation.cost if self._operation else 0

    @property
    def depth(self) -> int:
        return self._operation.depth if self._operation else 0

    def storage(self, to_change: bool = False) -> Any:
        """Raises LookupError if the CPU cannot compute it."""
        if self.is_blank:
            return torch.zeros(self.size, dtype=torch.uint8, device="cpu").untyped_storage()
        if operation := self._operation:
            self._operation, self._has_failed = None, True
            self._hold(operation.results()[self._slot])
            self._has_failed = False
        if self._has_failed:
            raise LookupError
        return self._data.clone() if to_change and self.readers > 1 else self._data

    def _hold(self, data: Any) -> None:
        global _held_bytes
        self._data = data
        _held_bytes += 0 if data is None else self.size

    def __del__(self) -> None:
        global _held_bytes
        with contextlib.suppress(TypeError):  # at exit the module is gone
            _held_bytes -= 0 if self._data is None else self.size


@dataclass(frozen=True, slots=True)
class TensorView:
    """A tensor's place in some contents."""

    contents: StorageContents
    dtype: Any
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Any, contents: StorageContents) -> "TensorView":
        if tensor.is_conj() or tensor.is_neg():  # its values are not those in its memory
            raise LookupError
        return cls(contents, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def on(self, storage: Any) -> Any:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(
            storage, self.offset, self.shape, self.stride
        )


class Operation:
    """A call that has been put off. Its results are the storages that it writes, and then its new ones."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: tuple[Any, Any],
        written: list[StorageContents],
        new: list[tuple[int, TensorView]],
        cost: int,
    ) -> None:
        """`arguments` has views for tensors. `new` has the layout of each new result, by its position."""
        self._function, self._arguments, self._written, self._new = function, arguments, written, new
        self._results: list[Any] | None = None
        self._slots = 0
        self.inputs = {leaf.contents for leaf in tree_leaves(arguments) if isinstance(leaf, TensorView)}
        for each in self.inputs:
            each.readers += 1
        self.cost = cost + max((each.cost for each in self.inputs), default=0)
        self.depth = 1 + max((each.depth for each in self.inputs), default=0)

    def add_slot(self) -> int:
        self._slots += 1
        return self._slots - 1

    def is_worth_keeping(self, may_compute: bool) -> bool:
        """A long chain is computed now if that is cheap, so that nothing grows with the program's length."""
        if self.depth <= _MAX_DEPTH:
            return self.cost <= _MAX_COST
        if not may_compute or self.cost > _CHEAP:
            return False
        try:
            self.results()
        except LookupError:
            return False
        self.cost = self.depth = 0
        return True

    def results(self) -> list[Any]:
        if self._results is None:
            self._results = []  # if it fails, it is not tried again
            try:
                self._results = self._compute()
            except (RuntimeError, ValueError, TypeError) as error:  # the CPU lacks some operations and types
                raise LookupError from error
            finally:
                self._arguments, self._written, self.inputs = ((), {}), [], set()
        return self._results

    def _compute(self) -> list[Any]:
        storages = {each: each.storage(to_change=each in self._written) for each in self.inputs}
        args, kwargs = tree_map(
            lambda leaf: leaf.on(storages[leaf.contents]) if isinstance(leaf, TensorView) else leaf,
            self._arguments,
        )
        returned = tree_leaves(self._function(*args, **kwargs))
        results = [storages[each] for each in self._written]
        for position, layout in self._new:
            results.append(layout.contents.storage())
            layout.on(results[-1]).copy_(returned[position])
        return results


def snapshot(tensor: Any) -> TensorView | None:
    """Of a real tensor, unless that is too large to keep. Large floats are data, and seldom give a size."""
    size = tensor.numel() * tensor.element_size()
    limit = MAX_ELEMENTS // 16 if tensor.is_floating_point() else MAX_ELEMENTS
    if tensor.numel() > limit or (size > _ALWAYS_HELD_BYTES and _held_bytes + size > _MAX_HELD_BYTES):
        return None
    copy = tensor.detach().clone()
    return TensorView.of(copy, StorageContents(size, copy.untyped_storage()))
