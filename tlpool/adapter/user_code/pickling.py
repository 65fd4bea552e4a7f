"""Jobs as bytes. Types are kept, tensors are described, and kernels travel with their source text."""

import dataclasses
import functools
import importlib
import io
import json
import linecache
import marshal
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import cloudpickle

from tlpool.adapter.user_code import functions
from tlpool.adapter.user_code.deferred import OPTIONS, Deferred
from tlpool.core.measurement import JobWithTensors, TensorData
from tlpool.jobs import DType, Job, Tensor, describe_tensor

_JIT_OPTIONS = tuple(name for name in OPTIONS if name != "debug_root_path")  # a worker writes nothing there


class Pickled(NamedTuple):
    parts: tuple[bytes, ...]  # source text, TVM's objects, the kernel, the rest. Jobs share equal ones
    modules: frozenset[str]  # the top-level modules that loading may import

    @property
    def data(self) -> bytes:
        return b"".join(self.parts)


class _Graph(NamedTuple):
    """A job's TVM objects. Pickled one by one, `n` and `n + 1` would each get an `n` of their own."""

    text: str
    homes: list[tuple[str, str]]  # the module and name of each global variable, which follow the objects
    imports: set[str]  # those of the modules that the pickle may import


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        self.modules: set[str] = set()
        self.nodes: list[Any] = []
        self.tensors: list[Any] | None = None  # where real tensors are noted, if their data is wanted
        self.arrived = types.SimpleNamespace()  # `loads` fills it with what travels beside the pickle

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(told := describe_tensor(thing), Tensor):
            if self.tensors is None or told is thing or thing.is_meta:
                return _meta_tensor, (told.shape, told.dtype, told.strides)
            index = next((i for i, each in enumerate(self.tensors) if each is thing), len(self.tensors))
            self.tensors[index : index + 1] = [thing]
            return _held_tensor, (self.arrived, index, tuple(told.shape), told.dtype, thing.stride())
        if isinstance(thing, DType):
            return _made_by, ("tilelang.language:dtype", thing.name, {})
        if isinstance(thing, Deferred):
            return Deferred, (thing.__wrapped__, thing._options)
        if _is_node(thing):
            self.nodes.append(thing)
            return _node, (self.arrived, len(self.nodes) - 1, type(thing))
        if isinstance(thing, types.CodeType):
            # TileLang reads a kernel's source, and the worker may not have the file.
            self.sources[thing.co_filename] = linecache.getlines(thing.co_filename)
            self.modules.update(name.partition(".")[0] for name in functions.names(thing))
            return marshal.loads, (marshal.dumps(thing),)  # cloudpickle would drop the file name
        elif isinstance(thing, types.ModuleType):
            self.modules.add(thing.__name__.partition(".")[0])
        elif isinstance(thing, type | types.FunctionType):
            self.modules.add((thing.__module__ or "").partition(".")[0])
        elif type(thing).__module__.startswith("tilelang.") and (reduced := _reduce_decorated(thing)):
            return reduced
        return super().reducer_override(thing)


def dumps(thing: Any) -> Pickled:
    file = io.BytesIO()
    pickler = _Pickler(file)
    kernel = thing
    while isinstance(kernel, Job):
        kernel = kernel.kernel
    if isinstance(thing, JobWithTensors):
        pickler.tensors, thing = thing.tensors, dataclasses.replace(thing, tensors=[])
    pickler.dump(pickler.arrived)
    pickler.dump(kernel)
    first, pickler.tensors = file.tell(), None  # arguments are always described
    pickler.dump(thing)  # refers to the kernel through the pickler's memo
    data = file.getvalue()
    graph = _graph_of(pickler.nodes, kernel, pickler.modules) if pickler.nodes else None
    common = pickle.dumps(pickler.sources), pickle.dumps(graph), data[:first]
    return Pickled((*map(_shared, common), data[first:]), frozenset(pickler.modules))


@functools.lru_cache(64)
def _shared(data: bytes) -> bytes:
    """One object for equal bytes, or each waiting job would hold a copy of its kernel's file."""
    return data


def loads(data: bytes, fill: Callable[[int, Any], Any] = lambda index, meta: meta) -> Any:
    """`fill` makes each of a `JobWithTensors`'s tensors, from its place in the list and its meta tensor."""
    file = io.BytesIO(data)
    for name, lines in pickle.load(file).items():
        provide_source(name, lines)
    graph = pickle.load(file)
    unpickler = pickle.Unpickler(file)
    vars(unpickler.load()).update(nodes=_nodes_of(graph) if graph else [], fill=fill)
    unpickler.load()
    return unpickler.load()


def tensor_bytes(tensor: Any) -> int:
    """The size of its `tensor_data`."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0


def tensor_data(tensor: Any) -> TensorData:
    """The gaps go too, since a kernel may fix the strides."""
    import torch

    flat = tensor.detach().as_strided([tensor_bytes(tensor) // tensor.element_size()], [1])
    return TensorData(
        flat.resolve_conj().resolve_neg().view(torch.uint8).cpu().numpy().tobytes(), tensor.is_cpu
    )


def tensor_from(sent: TensorData, meta: Any, device: str) -> Any:
    import torch

    if sent.data:
        flat = torch.frombuffer(bytearray(sent.data), dtype=torch.uint8)
        flat = flat.to("cpu" if sent.on_cpu else device).view(meta.dtype)
        return flat.as_strided(meta.shape, meta.stride())
    return torch.empty_like(meta, device="cpu" if sent.on_cpu else device)


def autotune_inputs() -> list[Any] | None:
    """What this thread has given to `set_autotune_inputs`."""
    capture = sys.modules.get("tilelang.autotuner.capture")
    inputs: list[Any] | None = capture.get_autotune_inputs() if capture else None
    return inputs


def provide_source(file_name: str, lines: list[str]) -> None:
    if lines:  # with no time stamp, linecache never checks the entry against a file
        linecache.cache[file_name] = (sum(map(len, lines)), None, lines, file_name)


def home_of(kernel: Any) -> tuple[types.ModuleType, str] | None:
    """The importable module and the name under which a kernel object is found, if any."""
    function = functions.function_of(kernel)
    if function is None or function.__module__ == "__main__":
        return None
    module = sys.modules.get(function.__module__)
    if module and getattr(module, "__file__", None) and vars(module).get(function.__name__) is kernel:
        return module, function.__name__
    return None


def _is_node(thing: Any) -> bool:
    """Whether TVM would pickle this as a graph of its own."""
    ffi = sys.modules.get("tvm_ffi")
    return bool(ffi and isinstance(thing, ffi.Object) and type(thing).__reduce__ is ffi.Object.__reduce__)


def _graph_of(nodes: list[Any], kernel: Any, modules: set[str]) -> _Graph:
    from tvm_ffi.serialization import to_json_graph_str

    package = kernel.partition(":")[0].partition(".")[0] if isinstance(kernel, str) else None
    found = _global_variables(nodes, modules | {package or ""})
    imports = {module for module, _ in found if module.partition(".")[0] in modules}
    return _Graph("".join(to_json_graph_str([*nodes, *found.values()])), list(found), imports)


def _global_variables(nodes: list[Any], packages: set[str]) -> dict[tuple[str, str], Any]:
    """The expressions' variables that are also globals, of the user's modules or of these packages.

    The worker's import makes such a variable anew, and a kernel may use it beside its arguments.
    """
    tir = sys.modules.get("tvm.tirx")
    if tir is None:
        return {}
    expressions = [node for node in nodes if isinstance(node, tir.PrimExpr)]
    used = {var for each in expressions for var in tir.analysis.undefined_vars(each)}
    found = {}
    for name, module in list(sys.modules.items()) if used else ():
        space = vars(module) if type(module) is types.ModuleType and name != "__main__" else {}
        if space.get("__file__") and (name.partition(".")[0] in packages or functions.is_own(module)):
            for attribute, value in list(space.items()):
                if issubclass(type(value), tir.Var) and value in used:
                    found[name, attribute] = value
    # Only expressions can be rewritten, and one must not lose a variable that it shares with a PrimFunc.
    others = [node for node in nodes if not isinstance(node, tir.PrimExpr)]
    return {home: var for home, var in found.items() if _size([*others, var]) > _size(others)}


def _size(nodes: list[Any]) -> int:
    from tvm_ffi.serialization import to_json_graph_str

    return len(json.loads(to_json_graph_str(nodes))["nodes"])


def _nodes_of(graph: _Graph) -> list[Any]:
    importlib.import_module("tilelang")  # registers the types, and puts its TVM on the path
    from tvm import tirx
    from tvm_ffi.serialization import from_json_graph_str

    nodes = list(from_json_graph_str(graph.text))
    ours = {}
    for (module, name), sent in zip(graph.homes, nodes[len(nodes) - len(graph.homes) :], strict=True):
        home = importlib.import_module(module) if module in graph.imports else sys.modules.get(module)
        var = getattr(home, name, None)
        if isinstance(var, tirx.Var) and (var.name, var.dtype) == (sent.name, sent.dtype):
            ours[sent] = var
    return [
        tirx.stmt_functor.substitute(node, ours) if ours and isinstance(node, tirx.PrimExpr) else node
        for node in nodes
    ]


def _node(arrived: Any, index: int, kind: Any) -> Any:
    if type(arrived.nodes[index]) is kind:
        return arrived.nodes[index]
    from tvm_ffi import get_global_func

    node = kind.__new__(kind)  # a subclass that only Python knows
    node.__init_handle_by_constructor__(get_global_func("ffi.ArrayGetItem"), [arrived.nodes[index]], 0)
    return node


def _reduce_decorated(thing: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    """Decorate again on the other side: these objects hold compiled kernels and generated code."""
    kind = type(thing).__name__
    if kind == "JITImpl":
        options = {name: getattr(thing, name) for name in _JIT_OPTIONS}
        return _made_by, ("tilelang:jit", functions.function_of(thing), options)
    if kind == "AutoTuneImpl":
        return type(thing), tuple(getattr(thing, field.name) for field in dataclasses.fields(thing))
    if kind == "Macro":
        return _made_by, ("tilelang.language:macro", functions.function_of(thing), {})
    return None


def _made_by(maker: str, argument: Any, options: dict[str, Any]) -> Any:
    """By name, since a caller need not have imported TileLang."""
    return pkgutil.resolve_name(maker)(argument, **options)


def _held_tensor(arrived: Any, index: int, shape: Iterable[int], dtype: str, strides: Iterable[int]) -> Any:
    return arrived.fill(index, _meta_tensor(shape, dtype, strides))


def _meta_tensor(shape: Iterable[int], dtype: str, strides: Iterable[int] | None) -> Any:
    import torch

    element = getattr(torch, dtype, None)
    if not isinstance(element, torch.dtype):
        raise ValueError(f"torch has no dtype {dtype!r}")
    if strides is None:
        return torch.empty(shape, dtype=element, device="meta")
    return torch.empty_strided(shape, strides, dtype=element, device="meta")
