"""CUDA's random number generators, and what the CPU runs in place of an operation that draws from one."""

import dataclasses
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tlpool.adapter.simulated_gpu import invented, memory, philox
from tlpool.core.gpus import Profile

_StockGenerator: Any = torch.Generator
_STATE = struct.Struct("QQ")
_WIDE_RANGE = 1 << 28  # from here on, torch draws 64 bits for an integer

_max_threads = 0  # 0 if the profile does not say


class CudaGenerator(_StockGenerator):  # type: ignore[misc]
    def __new__(cls, device: Any) -> Any:
        return _StockGenerator.__new__(cls)

    def __init__(self, device: Any) -> None:
        self._device, self._seed, self._offset = device, 0, 0
        self.is_exact = False  # whether a GPU's would be in the same state

    @property
    def device(self) -> Any:
        return self._device

    def manual_seed(self, seed: int) -> "CudaGenerator":
        self._seed, self._offset, self.is_exact = int(seed) % (1 << 64), 0, True
        return self

    def seed(self) -> int:
        self.is_exact = False
        return self._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> "CudaGenerator":
        self._offset = offset
        return self

    def get_state(self) -> Any:
        state = _STATE.pack(self._seed, self._offset + (not self.is_exact))  # a real offset is even
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(self, state: Any) -> "CudaGenerator":
        self._seed, offset = _STATE.unpack(bytes(state.tolist()))
        self._offset, self.is_exact = offset & ~1, not offset & 1
        return self

    def clone_state(self) -> "CudaGenerator":
        return CudaGenerator(self._device).set_state(self.get_state())

    def draw(self, count: int, is_wide: bool = False) -> philox.Draw:
        drawn = philox.Draw(self._seed, self._offset, count, _max_threads or philox.BLOCK, is_wide)
        self._offset += 4 * drawn.rounds
        self.is_exact &= bool(_max_threads)
        return drawn


class _AnyGenerator(type(_StockGenerator)):  # type: ignore[misc]
    """`torch.Generator`, which also takes a CUDA device."""

    def __call__(cls, device: Any = "cpu") -> Any:
        if cls is torch.Generator and (cuda := memory.cuda_device(device)):
            return CudaGenerator(cuda)
        return _StockGenerator(device) if cls is torch.Generator else super().__call__(device)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _StockGenerator)


default = CudaGenerator(torch.device("cuda", 0))


def install(profile: Profile) -> None:
    global _max_threads
    figures = profile.properties
    if profile.kind == "cuda":
        blocks = int(figures.get("max_threads_per_multi_processor", 0)) // philox.BLOCK
        _max_threads = int(figures.get("multi_processor_count", 0)) * blocks * philox.BLOCK
    torch.Generator = _AnyGenerator("Generator", (_StockGenerator,), {"__module__": "torch"})
    answers = {
        "manual_seed": default.manual_seed,
        "manual_seed_all": default.manual_seed,
        "seed": default.seed,
        "seed_all": default.seed,
        "initial_seed": default.initial_seed,
        "get_rng_state": lambda device="cuda": default.get_state(),
        "get_rng_state_all": lambda: [default.get_state()],
        "set_rng_state": lambda new_state, device="cuda": default.set_state(new_state),
        "set_rng_state_all": lambda new_states: default.set_state(next(iter(new_states))),
    }
    vars(torch.cuda).update(answers, default_generators=(default,))
    vars(torch.cuda.random).update(answers)


def replacement(op: Any, named: dict[str, Any], result: Any, device: Any) -> tuple[Callable[..., Any], bool]:
    """Advance the generator past a random operation. Returns what computes it, and whether exactly."""
    generator = memory.state.generator or default
    values = _values(op.overloadpacket.__name__, named, result, generator) if device.type == "cuda" else None
    if device.type == "cpu":  # its generator would have gone on, which takes as long as drawing
        invented.note("the CPU's random numbers from here until the next seed")
    if values is None:
        generator.is_exact &= device.type != "cuda"
        return _on_the_cpu(op, generator.draw(device.type == "cuda")), False
    shape, dtype, in_place = result.shape, result.dtype, op._schema.is_mutable

    def compute(*args: Any, **kwargs: Any) -> Any:
        drawn = torch.from_numpy(values()).to(dtype).view(shape)
        return kwargs.get("out", args[0]).copy_(drawn) if in_place else drawn

    return compute, generator.is_exact and result.is_contiguous()


def _values(name: str, named: dict[str, Any], result: Any, generator: CudaGenerator) -> Any:
    """A function that gives the numbers, or None for a distribution that is not reproduced."""
    if not isinstance(result, torch.Tensor) or not result.numel():
        return None
    count, name = result.numel(), name.removesuffix("_like").removesuffix("_")
    if any(isinstance(value, torch.Tensor) for key, value in named.items() if key not in ("self", "out")):
        return None
    if name == "randperm":
        keys = generator.draw(count, is_wide=True)
        tie_offset = generator.get_offset()
        generator.set_offset(tie_offset + -(-count // 4) * 4)
        return lambda: philox.permutation(keys, tie_offset)
    if name in ("randint", "random") and (high := named.get("high", named.get("to"))) is not None:
        low = named.get("low", named.get("from", 0))
        draw = generator.draw(count, is_wide=high - low >= _WIDE_RANGE)
        return lambda: (draw.integers() % np.uint64(high - low)).astype(np.int64) + low
    if result.dtype is torch.float64 or result.is_complex():
        return None
    if name in ("rand", "uniform"):
        start, end, draw = named.get("from", 0.0), named.get("to", 1.0), generator.draw(count)
        dtype = result.dtype
        return lambda: _uniform(draw, start, end, dtype)
    if name in ("randn", "normal"):
        mean, deviation, draw = named.get("mean", 0.0), named.get("std", 1.0), generator.draw(count)
        return lambda: draw.normal() * np.float32(deviation) + np.float32(mean)
    if name == "bernoulli" and "p" in named:
        chance, draw = np.float32(named["p"]), generator.draw(count)
        return lambda: draw.uniform() < chance
    return None


def _uniform(draw: philox.Draw, start: float, end: float, dtype: Any) -> Any:
    low, high = torch.tensor([start, end], dtype=dtype, device="cpu").float().numpy()
    rounded = torch.from_numpy(draw.uniform() * (high - low) + low).to(dtype).float().numpy()
    return np.where(rounded == high, low, rounded)


def _on_the_cpu(op: Any, draw: philox.Draw) -> Callable[..., Any]:
    def compute(*args: Any, **kwargs: Any) -> Any:
        own = torch.default_generator.get_state()  # the program's CPU numbers must not change
        torch.default_generator.manual_seed(hash(dataclasses.astuple(draw)))
        try:
            return op(*args, **kwargs)
        finally:
            torch.default_generator.set_state(own)

    return compute
