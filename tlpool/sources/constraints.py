"""Conditions on a job's keywords, such as "bm * bn <= 32768"."""

import ast
import numbers
from collections.abc import Collection, Mapping
from typing import Any

from tlpool.errors import SetupError, nearest
from tlpool.jobs import DType

MAX_LENGTH = 1000

_FUNCTIONS = {"min": min, "max": max, "abs": abs}
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.List, ast.Call, ast.IfExp),
    *(ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not, ast.USub, ast.Compare),
    *(ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.In, ast.NotIn),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
)
_BUILT_IN = {"__builtins__": {}, "true": True, "false": False, **_FUNCTIONS}  # as TOML spells them
_NUMBER = "a number"  # no constraint can spell this name


def _number(value: Any) -> Any:
    if type(value) is not int and not isinstance(value, numbers.Number):
        raise TypeError(f"{value!r} is not a number")
    return value


_GLOBALS = {**_BUILT_IN, _NUMBER: _number}


def _plain(value: Any) -> Any:
    """As a constraint would spell it, or the two would never be equal."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.name if isinstance(value, DType) else value


class _Guard(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        """Arithmetic is for numbers. On text or an array, * and % could fill the memory."""
        left, right = (
            ast.Call(ast.Name(_NUMBER, ast.Load()), [self.visit(side)], [])
            for side in (node.left, node.right)
        )
        return ast.BinOp(left, node.op, right)

    def visit_List(self, node: ast.List) -> ast.expr:
        """A sweep's arrays arrive as tuples."""
        return ast.Tuple([self.visit(item) for item in node.elts], node.ctx)


class Constraint:
    def __init__(self, source: str, names: Collection[str]) -> None:
        """`names` are the keywords that it may use."""
        self._source = source = " ".join(source.split())
        if len(source) > MAX_LENGTH:
            raise SetupError(f"a constraint is longer than {MAX_LENGTH:,} characters. Write several.")
        try:
            tree = ast.parse(source, mode="eval")
            self._check(nodes := list(ast.walk(tree)), names)
            self._code = compile(ast.fix_missing_locations(_Guard().visit(tree)), "<constraint>", "eval")
        except SetupError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._error(
                'is not an expression. Write it like "bm * bn <= 32768" or "bm == bn"'
            ) from None
        self._names = list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))

    def _check(self, nodes: list[ast.AST], names: Collection[str]) -> None:
        for node in nodes:
            is_unknown_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") not in _FUNCTIONS
            if is_unknown_call or not isinstance(node, _SYNTAX):
                raise self._error(
                    "may use only + - * / // % == != < <= > >=, in, and, or, not, if, min, max and abs"
                )
            if isinstance(node, ast.Name) and node.id not in names and node.id not in _BUILT_IN:
                hint = nearest(node.id, names)
                raise SetupError(
                    f"the constraint {self._source!r} names {node.id!r}, which no job has.{hint}"
                )

    def __call__(self, keywords: Mapping[str, Any]) -> bool:
        values = {name: _plain(keywords[name]) for name in self._names if name in keywords}
        try:
            answer = eval(self._code, _GLOBALS, values)
        except Exception as error:
            given = ", ".join(f"{name}={value!r}" for name, value in values.items())
            raise self._error(f"fails{f' for {given}' * bool(given)}: {error}") from None
        if not isinstance(answer, bool):  # "N % bn" would keep just what it was meant to drop
            raise self._error(f"gives {answer!r}, and not true or false. Compare it with something")
        return answer

    def _error(self, text: str) -> SetupError:
        return SetupError(f"the constraint {self._source!r} {text}.")
