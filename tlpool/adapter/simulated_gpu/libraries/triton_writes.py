"""Which arguments a Triton kernel plainly writes, by its source: a counter of zeros must not stay known."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any


@functools.cache
def written(function: Callable[..., Any]) -> frozenset[str]:
    """The names from which the address of one of its own stores or atomics is derived."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
    except (OSError, TypeError, SyntaxError):
        return frozenset()
    names = {
        name
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "").startswith(("store", "atomic_"))
        for address in node.args[:1]
        for name in _sources(address)
    }
    flows = [(set(_sources(left)), set(_sources(right))) for node in nodes for left, right in _flows(node)]
    while fresh := {name for left, right in flows if left & names for name in right} - names:
        names |= fresh
    return frozenset(names)


def _flows(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    if isinstance(node, ast.Assign):
        yield from ((target, node.value) for target in node.targets)
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield node.target, node.value
    elif isinstance(node, ast.For | ast.comprehension):
        yield node.target, node.iter


def _sources(node: ast.AST) -> Iterator[str]:
    """The names in an expression, without those that are only loaded from."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "load"):
        for child in ast.iter_child_nodes(node):
            yield from _sources(child)
