"""The module globals that a job reads, as the caller has them.

A worker imports the job's module afresh, and so lacks whatever the caller has changed in it. The caller
therefore lists the globals that the job's functions name, and the job's process takes those that differ.
"""

import ast
import contextlib
import dis
import enum
import functools
import hashlib
import importlib
import importlib.machinery
import inspect
import itertools
import os
import pkgutil
import sys
import types
from collections.abc import Iterable
from typing import Any

from tlpool.adapter.user_code import functions, pickling
from tlpool.core.messages import Global, warn
from tlpool.jobs import describe_tensor

MAX_FUNCTIONS = 500
MAX_ITEMS = 10_000  # in one global
_FRAMEWORKS = {"tilelang", "tlpool", "torch", "triton", "tvm", "tvm_ffi", "numpy", "ray", "pytest", "_pytest"}
_SCALARS = (type(None), int, float, complex, str, bytes, range, enum.Enum, os.PathLike)


class _NotData(Exception):
    """The value holds something that cannot be compared between processes."""


def of(things: Iterable[Any], adopt: bool) -> tuple[Global, ...]:
    """In the caller. Without `adopt`, a difference is only named."""
    walk = _GlobalsWalk()
    for thing in things:
        if home := pickling.home_of(thing):
            walk.note(home[0].__name__, home[1], thing)
        walk.enter(thing)
    for function, owner in itertools.islice(walk.functions, MAX_FUNCTIONS):  # the list grows meanwhile
        walk.read(function, owner)
    found = []
    for (module, name), (value, text) in walk.found.items():
        address = pickled = None
        if functions.function_of(value) and not adopt:
            continue  # a named kernel is meant as its file has it now
        if adopt and (module, name) not in walk.assigned:
            if home := pickling.home_of(value):
                address = f"{home[0].__name__}:{home[1]}"
            else:
                with contextlib.suppress(Exception):
                    pickled = pickling.dumps(value).data
        found.append(Global(module, name, _digest(text), text[:80], address, pickled))
    return tuple(found)


def restore(state: Iterable[Global], asked_the_device: bool) -> None:
    """In a job's process."""
    for each in state:
        *path, last = each.name.split(".")
        try:
            module = importlib.import_module(each.module)
            owner = functools.reduce(getattr, path, module)
        except Exception:
            continue  # the job reports it, if it comes that far
        if _digest(_current(owner, last)) == each.digest:
            continue
        name = f"{each.module}.{each.name}"
        # What an import computes may rightly differ, with the GPU type or the node.
        computed = (asked_the_device or not _is_own(module)) and not _is_literal(module, each.name)
        if each.home or (each.pickled and not computed):
            value = pkgutil.resolve_name(each.home) if each.home else pickling.loads(each.pickled or b"")
            (setattr if isinstance(owner, type) else object.__setattr__)(owner, last, value)
        now = _current(owner, last)
        if _digest(now) == each.digest:
            print(f"tlpool: {name} is {each.text}, as in the caller.")
        elif each.home and now.split()[:2] != each.text.split()[:2]:
            raise RuntimeError(
                f"{name} has been edited since the caller imported it, so the caller would ask for other "
                "kernels. Reload its module, or name the kernel as 'module:attribute' to build the file's."
            )
        else:
            warn(f"{name} is {each.text} in the caller, and the job runs with the value from its import.")


class _GlobalsWalk:
    def __init__(self) -> None:
        self.functions: list[tuple[types.FunctionType, Any]] = []  # each with its class
        self.found: dict[tuple[str, str], tuple[Any, str]] = {}
        self.assigned: set[tuple[str, str]] = set()  # by the job's own code, which will do so again
        self._seen: dict[int, Any] = {}

    def enter(self, thing: Any, owner: Any = None) -> None:
        if isinstance(thing, _SCALARS) or id(thing) in self._seen or len(self._seen) > MAX_ITEMS:
            return
        self._seen[id(thing)] = thing
        inner: list[Any] = []
        if function := functions.function_of(thing):
            if _is_followed(function.__globals__.get("__name__")):
                self.functions.append((function, owner))
            inner = [*functions.cells(function), vars(function).get("__wrapped__")]
        elif isinstance(thing, functools.partial):
            inner = [thing.func, thing.args, thing.keywords]
        elif isinstance(thing, types.MethodType):
            inner = [thing.__func__, thing.__self__]
        elif isinstance(thing, staticmethod | classmethod | property):
            inner = [thing.fget if isinstance(thing, property) else thing.__func__]
        elif isinstance(thing, list | tuple | dict):
            inner = list(itertools.islice(thing.values() if isinstance(thing, dict) else thing, 100))
        elif isinstance(thing, type):
            if _is_own(sys.modules.get(thing.__module__)) or thing.__module__ == "__main__":
                owner, inner = thing, [*vars(thing).values(), *thing.__bases__]
        elif not isinstance(thing, types.ModuleType):
            inner = [type(thing), _attributes(thing).get("__wrapped__")]
        for each in inner:
            self.enter(each, owner)

    def read(self, function: types.FunctionType, owner: Any) -> None:
        names, assigned = _names(function.__code__)
        home = function.__globals__.get("__name__", "")
        self.assigned |= {(home, name) for name in assigned}
        # Where the names may be: the module, the class, and the modules that those or imports lead to.
        places = [(home, "", function.__globals__)]
        near = [
            owner,
            *functions.cells(function),
            *(m for name in names if _is_own(m := sys.modules.get(name))),
        ]
        places += filter(None, map(_place, near))
        visited = set()
        for module, prefix, space in places:
            if (module, prefix) not in visited:
                visited.add((module, prefix))
                for name in sorted(names & space.keys()):
                    self.note(module, prefix + name, value := space[name])
                    places += filter(None, [_place(value)])

    def note(self, module: str, name: str, value: Any) -> None:
        self.enter(value)
        home = sys.modules.get(module)
        if (module, name) in self.found or module == "__main__" or not getattr(home, "__file__", None):
            return  # the last two travel by value
        if name.rpartition(".")[2].startswith("__") or "<locals>" in name or isinstance(value, type):
            return
        if (function := functions.function_of(value)) and not _is_comparable(home, function):
            return
        try:
            self.found[module, name] = value, _describe(value)
        except _NotData:
            if _is_record(value) and name.count(".") < 3:
                for attribute, inner in _attributes(value).items():
                    self.note(module, f"{name}.{attribute}", inner)


def _place(value: Any) -> tuple[str, str, Any] | None:
    """A module or a class of the user's, as its module's name, its own, and its contents."""
    if isinstance(value, types.ModuleType) and _is_followed(name := vars(value).get("__name__")):
        return str(name), "", vars(value)
    if isinstance(value, type) and _is_own(sys.modules.get(value.__module__)):
        return value.__module__, f"{value.__qualname__}.", vars(value)
    return None


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[set[str], set[str]]:
    """The names that code uses, and the globals that it assigns."""
    steps = (step for each in functions.codes(code) for step in dis.get_instructions(each))
    return functions.names(code), {step.argval for step in steps if step.opname == "STORE_GLOBAL"}


def _describe(value: Any) -> str:
    """Equal in two processes for equal data."""
    left = MAX_ITEMS

    def text(value: Any) -> str:
        nonlocal left
        if (left := left - 1) < 0:
            raise _NotData
        kind = type(value)
        if isinstance(value, _SCALARS) or (kind.__module__, kind.__name__) == ("torch", "dtype"):
            return repr(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(text, value))}]"
        if isinstance(value, set | frozenset):
            return f"{{{', '.join(sorted(map(text, value)))}}}"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{text(name)}: {text(inner)}' for name, inner in value.items())}}}"
        if isinstance(value, types.CodeType):
            return value.co_code.hex() + text([value.co_names, value.co_consts])
        if value is Ellipsis or (kind.__module__ == "numpy" and kind.__name__ != "ndarray"):
            return repr(value)
        if (tensor := describe_tensor(value)) is not value:
            return f"{tensor!r} {tensor.strides or ''}".strip()
        if _is_record(value) and _attributes(value):
            return kind.__name__ + text(_attributes(value))
        raise _NotData

    def digest(*parts: Any) -> str:
        texts = []
        for part in parts:
            with contextlib.suppress(_NotData):
                texts.append(text(part))
        return _digest(" ".join(texts))[:8]

    try:
        if function := functions.function_of(value):
            options = _attributes(value).get("_options") or _attributes(value)
            given = function.__defaults__, *map(options.get, ("pass_configs", "compile_flags"))
            return f"<code {digest(function.__code__)} with {digest(*given, *functions.cells(function))}>"
        return text(value)
    except RecursionError:
        raise _NotData from None


def _current(owner: Any, name: str) -> str:
    with contextlib.suppress(_NotData, KeyError):
        return _describe((vars(owner) if isinstance(owner, type) else _attributes(owner))[name])
    return ""


def _digest(text: str) -> str:
    return hashlib.sha256(ascii(text).encode()).hexdigest()[:32]


def _attributes(value: Any) -> dict[str, Any]:
    """An ordinary lookup could wake a deferred stand-in."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        slots = getattr(type(value), "__slots__", ()) if _is_record(value) else ()
        return {name: getattr(value, name) for name in slots if hasattr(value, name)}


def _is_record(value: Any) -> bool:
    kind = type(value)
    plain = kind.__name__ in ("SimpleNamespace", "Namespace") or hasattr(kind, "__dataclass_fields__")
    return (plain and _is_followed(kind.__module__, True)) or _is_own(sys.modules.get(kind.__module__))


def _is_followed(module: object, or_standard: bool = False) -> bool:
    package = str(module).partition(".")[0]
    return package not in _FRAMEWORKS and (or_standard or package not in sys.stdlib_module_names)


def _is_own(module: object) -> bool:
    return functions.is_own(module) and _is_followed(vars(module).get("__name__"))


def _is_comparable(module: object, function: types.FunctionType) -> bool:
    """Whether a worker compiles the same code. pytest and `python -O` rewrite theirs."""
    loader = getattr(function.__globals__.get("__spec__"), "loader", None)
    plain = loader is None or type(loader) is importlib.machinery.SourceFileLoader
    return _is_own(module) and plain and not sys.flags.optimize


def _is_literal(module: types.ModuleType, name: str) -> bool:
    """Whether the module gives that global a constant, and nothing else, while it is imported."""
    with contextlib.suppress(OSError, SyntaxError, TypeError, ValueError):
        pending: list[ast.AST] = [ast.parse(inspect.getsource(module))]
        literal = False
        while pending:
            node = pending.pop()
            targets = getattr(node, "targets", None) or [getattr(node, "target", None)]
            if any(getattr(target, "id", None) == name for target in targets):
                ast.literal_eval(getattr(node, "value", None) or "?")
                literal = not isinstance(node, ast.AugAssign)
            elif not isinstance(node, ast.FunctionDef | ast.ClassDef):
                pending += ast.iter_child_nodes(node)
        return literal
    return False
