"""Streams, events, graphs and memory statistics. Nothing runs on them, so nothing is ever waited for."""

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch

from tlpool.adapter.simulated_gpu import device, invented, memory
from tlpool.adapter.simulated_gpu.memory import Allocation, MemoryUse
from tlpool.core.gpus import Profile

_DO_NOTHING = """init empty_cache ipc_collect set_per_process_memory_fraction reset_accumulated_memory_stats
set_sync_debug_mode empty_host_cache"""
_handles = itertools.count()


def _nothing(*_: Any, **__: Any) -> None:
    return None


class SimulatedStream:
    def __init__(self, device: Any = None, priority: int = 0, **_: Any) -> None:
        self.device = memory.cuda_device(device) or memory.state.current
        self.device_index, self.priority = self.device.index, priority
        self.cuda_stream = self.native_handle = self.stream_id = next(_handles)

    wait_event = wait_stream = synchronize = _nothing

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return memory.state.captured is not None

    def record_event(self, event: Any = None) -> Any:
        return event or SimulatedEvent()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __enter__(self) -> Self:
        _streams.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _streams.pop()


class SimulatedEvent:
    cuda_event = event_id = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        self.device = memory.state.current

    record = wait = synchronize = _nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Any) -> float:
        return invented.milliseconds()


class SimulatedGraph:
    """The captured code runs once, like any other. A replay makes what it wrote unknown."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self._written = weakref.WeakSet[Allocation]()  # what the capture has freed must not count as in use

    enable_debug_mode = debug_dump = register_generator_state = instantiate = _nothing

    def capture_begin(self, *_: Any, **__: Any) -> None:
        memory.state.captured = self._written

    def capture_end(self) -> None:
        memory.state.captured = None

    def replay(self) -> None:
        for allocation in self._written:
            allocation.contents = None

    def reset(self) -> None:
        self._written.clear()

    def pool(self) -> tuple[int, int]:
        return 0, id(self)


class SimulatedCapture:
    def __init__(self, cuda_graph: SimulatedGraph, *_: Any, **__: Any) -> None:
        self.cuda_graph = cuda_graph

    def __enter__(self) -> None:
        self.cuda_graph.capture_begin()

    def __exit__(self, *_: object) -> None:
        self.cuda_graph.capture_end()


class SimulatedMemoryPool:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.id = 0, next(_handles)

    def snapshot(self, *_: Any, **__: Any) -> list[Any]:
        return []


class CurrentDevice:
    def __init__(self, device: Any) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._before = memory.state.current
        _set_device(self._device)

    def __exit__(self, *_: object) -> None:
        memory.state.current = self._before


_default_stream = SimulatedStream()
_streams = [_default_stream]


def install(profile: Profile) -> None:
    total = functools.partial(device.figure, profile, "total_memory", "the size of the GPU's memory")

    def free_and_total(device: Any = None) -> tuple[int, int]:
        invented.note("the GPU's free memory")
        return max(total() - MemoryUse.allocated, 0), total()

    shared: dict[str, Any] = {
        **dict.fromkeys([*_DO_NOTHING.split(), "synchronize"], _nothing),
        "current_stream": lambda device=None: _streams[-1],
        "set_stream": lambda stream: _streams.__setitem__(-1, stream),
        "memory_stats": _memory_stats,
        "reset_peak_memory_stats": _reset_peak,
        **{f"memory_{kind}": _statistic(f"{kind}_bytes.all.current") for kind in ("allocated", "reserved")},
        **{f"max_memory_{kind}": _statistic(f"{kind}_bytes.all.peak") for kind in ("allocated", "reserved")},
    }
    cuda = shared | {
        "Stream": SimulatedStream,
        "ExternalStream": lambda stream_ptr, device=None, **_: SimulatedStream(device),
        "Event": SimulatedEvent,
        "CUDAGraph": SimulatedGraph,
        "graph": SimulatedCapture,
        "graph_pool_handle": lambda: (0, next(_handles)),
        "MemPool": SimulatedMemoryPool,
        "use_mem_pool": _use_pool,
        "make_graphed_callables": lambda callables, *_, **__: callables,
        "is_current_stream_capturing": _default_stream.is_capturing,
        "stream": lambda stream: stream or contextlib.nullcontext(),
        "default_stream": lambda device=None: _default_stream,
        "device": CurrentDevice,
        "device_of": lambda obj: CurrentDevice(obj.device),
        "current_device": lambda: memory.state.current.index,
        "set_device": _set_device,
        "is_initialized": lambda: MemoryUse.peak > 0,
        "mem_get_info": free_and_total,
        "memory_summary": lambda *_, **__: "The GPU is simulated.",
        "memory_snapshot": lambda *_, **__: [],
        "reset_max_memory_allocated": _reset_peak,
        "can_device_access_peer": lambda device, peer_device: False,
    }
    accelerator = shared | {
        "is_available": lambda: torch.cuda.is_available(),
        "device_count": lambda: torch.cuda.device_count(),
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": cuda["current_device"],
        "set_device_index": _set_device,
        "device_index": CurrentDevice,
        "get_memory_info": free_and_total,
    }
    vars(torch.cuda).update(cuda)
    for part in (torch.cuda.memory, torch.cuda.streams, torch.cuda.graphs):
        vars(part).update({name: value for name, value in cuda.items() if hasattr(part, name)})
    if hasattr(torch, "accelerator"):
        vars(torch.accelerator).update(accelerator)
    torch.Stream, torch.Event = SimulatedStream, SimulatedEvent
    torch._C._cuda_getCurrentRawStream = lambda index: _streams[-1].cuda_stream
    torch.backends.cudnn.is_acceptable = lambda tensor: False  # recurrent layers would call into it
    torch._C._cuda_getDevice = cuda["current_device"]
    torch.cuda._sleep = torch.Tensor.record_stream = _nothing
    vars(torch.cuda.profiler).update(start=_nothing, stop=_nothing)
    vars(torch.cuda.nvtx).update(
        dict.fromkeys(["range_push", "range_pop", "range_start", "range_end", "mark"], _nothing)
    )


@contextlib.contextmanager
def _use_pool(pool: Any, device: Any = None) -> Iterator[None]:
    yield


def _set_device(device: Any) -> None:
    if device != -1:
        memory.state.current = memory.cuda_device(device) or memory.state.current


def _memory_stats(device: Any = None) -> dict[str, int]:
    """They count the simulated tensors, and nothing that a real allocator or library adds."""
    invented.note("the GPU's memory in use")
    figures = {"current": MemoryUse.allocated, "peak": MemoryUse.peak}
    kinds = ("allocated", "reserved", "active")
    return collections.defaultdict(
        int, {f"{kind}_bytes.all.{when}": size for kind in kinds for when, size in figures.items()}
    )


def _statistic(name: str) -> Callable[..., int]:
    return lambda device=None: _memory_stats()[name]


def _reset_peak(device: Any = None) -> None:
    MemoryUse.peak = MemoryUse.allocated
