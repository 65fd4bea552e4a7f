"""Sharing TileLang's rewriting of Python source among a worker's children.

Before it runs a kernel function, TileLang parses its source and rewrites the syntax tree. That is most
of elaboration, and each fresh child would do it again. What is kept here is code, never TIR or a key.
"""

import ast
import contextlib
import copy
import functools
import hashlib
import inspect
import linecache
import marshal
import os
import pickle
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import tilelang.language as T

from tlpool.adapter import upstream
from tlpool.adapter.releases import versions

_folder: Path


def install(folder: Path) -> None:
    global _folder
    folder.mkdir(exist_ok=True)
    _folder = folder
    upstream.patch("get_ast", _shared_tree)
    upstream.patch("_macro_template", _shared_macro)
    upstream.patch("mutate", _shared_function)


def _place(code: CodeType, *more: object) -> Path | None:
    """Named by the text of the function's file, so an edit gives another place."""
    linecache.checkcache(file := code.co_filename)  # as `inspect` does before it reads
    lines = linecache.getlines(file)
    text = repr((os.path.abspath(file), file, code.co_firstlineno, code.co_qualname, more)) + "".join(lines)
    return _folder / hashlib.sha256(text.encode(errors="replace")).hexdigest() if lines else None


def _get(place: Path | None) -> Any:
    with contextlib.suppress(OSError):
        return pickle.loads(place.read_bytes()) if place else None
    return None


def _put(place: Path | None, value: object) -> None:
    if place:
        with contextlib.suppress(OSError, RecursionError):
            staged = place.with_suffix(f".{threading.get_native_id()}")
            staged.write_bytes(pickle.dumps(value))
            staged.replace(place)


def _shared_tree(get_ast: Callable[[Any], ast.AST], function: Any) -> Any:
    place = _place(function.__code__, "tree") if _is_plain(function) else None
    if (tree := _get(place)) is None:
        _put(place, tree := get_ast(function))
    return tree


@functools.cache
def _shared_macro(template: Callable[..., Any], code: CodeType, *inputs: object) -> Any:
    place = _place(code, "macro", inputs)
    if kept := _get(place):
        return marshal.loads(kept[0]), kept[1]
    if made := template(code, *inputs):
        _put(place, (marshal.dumps(made[0]), made[1]))
    return made


def _shared_function(mutate: Callable[[Any], Any], function: Any) -> Any:
    with contextlib.suppress(RecursionError):  # a tree too deep to pickle
        if _is_plain(function):
            return _Rewrite(function)
    return mutate(function)


class _Rewrite:
    """In place of TileLang's `IRGenerator`, and made only when it is run.

    A library rewrites all its jit functions at import, and one that returns a `T.prim_func` never runs
    its own rewrite. The text and the names stay as they were at decoration.
    """

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._closure, self._names = upstream.get("get_func_nonlocals")(function), dict(function.__globals__)
        self._file = inspect.getsourcefile(function) or inspect.getfile(function)
        self._path = versions.rewriters_file_name(self._file)
        self._place = _place(function.__code__, "function", list(self._closure))
        place = _place(function.__code__, "outline")
        if (outline := _get(place)) is None:
            tree = upstream.get("get_ast")(function)
            _put(place, outline := (pickle.dumps(tree), list(_annotations(tree))))
        self._tree, annotations = outline
        mutator = self._mutator()
        for statement, arguments in annotations:
            upstream.get("_parse_arg_annot", mutator)(statement, arguments)
        self.extra_type_hints = mutator.extra_type_hints

    @functools.cached_property
    def gen(self) -> Any:
        """A rewrite evaluates a few names, such as `T.Kernel`. It is reused only if they are still alike."""
        mutator = self._mutator()
        code, probes = _get(self._place) or (None, [])
        evaluate = upstream.get("_try_eval", mutator)
        if code is None or any(_role(evaluate(node)) != role for node, role in probes):
            code, probes = self._rewrite(mutator)
            _put(self._place, (code, probes))
        return FunctionType(marshal.loads(code), self._function.__globals__)(**self._closure)

    @property
    def source(self) -> str:
        return ast.unparse(ast.fix_missing_locations(self._mutator().visit(pickle.loads(self._tree))))

    def __reduce__(self) -> Any:
        return upstream.get("IRGenerator"), (self.gen, self.source, self.extra_type_hints)

    def _rewrite(self, mutator: Any) -> tuple[bytes, list[Any]]:
        probes = []

        def noting(evaluate: Any, node: ast.expr) -> Any:
            probes.append((copy.deepcopy(node), _role(value := evaluate(node))))
            return value

        upstream.patch("_try_eval", noting, mutator)
        tree = mutator.visit(pickle.loads(self._tree))
        made = upstream.get("get_compiled_object")(tree, "make_closure", self._file, self._names)
        return marshal.dumps(made.__code__), probes

    def _mutator(self) -> Any:
        return upstream.get("DSLMutator")(self._closure, self._names, self._path)


def _annotations(node: ast.AST) -> Iterator[tuple[ast.AnnAssign, set[str]]]:
    """Statements such as `A: T.Tensor[...]`, each with its function's arguments, in the rewriter's order."""
    if isinstance(node, ast.FunctionDef):
        arguments = {arg.arg for arg in ast.iter_child_nodes(node.args) if isinstance(arg, ast.arg)}
        yield from ((line, arguments) for line in node.body if isinstance(line, ast.AnnAssign))
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from _annotations(child)


def _role(value: Any) -> tuple[object, ...]:
    """All that the rewriter asks of a value."""
    return type(value).__module__, type(value).__qualname__, value is T.ptr, versions.is_launch(value)


def _is_plain(function: Any) -> bool:
    return isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
