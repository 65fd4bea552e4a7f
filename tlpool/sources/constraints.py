"""Conditions on a job's keywords, such as "bm * bn <= 32768"."""

import ast
from collections.abc import Collection, Mapping
from typing import Any

from tlpool.errors import SetupError, nearest

MAX_LENGTH = 1000

_FUNCTIONS = {"min": min, "max": max, "abs": abs}
_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.Name, ast.Load, ast.Tuple, ast.List, ast.Call, ast.IfExp),
    *(ast.BoolOp, ast.boolop, ast.UnaryOp, ast.Not, ast.USub, ast.Compare, ast.cmpop),
    *(ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod),
)
_BUILT_IN = {"__builtins__": {}, "true": True, "false": False, **_FUNCTIONS}  # as TOML spells them


class Constraint:
    def __init__(self, source: str, names: Collection[str]) -> None:
        """`names` are the keywords that it may use."""
        self._source = source = " ".join(source.split())
        if len(source) > MAX_LENGTH:
            raise SetupError(f"a constraint is longer than {MAX_LENGTH:,} characters. Write several.")
        try:
            tree = ast.parse(source, mode="eval")
            self._code = compile(tree, "<constraint>", "eval")
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._error(
                'is not an expression. Write it like "bm * bn <= 32768" or "bm == bn"'
            ) from None
        for node in ast.walk(tree):
            is_unknown_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") not in _FUNCTIONS
            if is_unknown_call or not isinstance(node, _SYNTAX):
                raise self._error(
                    "may use only + - * / // %, comparisons, and, or, not, if, min, max and abs"
                )
            if isinstance(node, ast.Name) and node.id not in names and node.id not in _BUILT_IN:
                hint = nearest(node.id, names)
                raise SetupError(f"the constraint {source!r} names {node.id!r}, which no job has.{hint}")

    def __call__(self, keywords: Mapping[str, Any]) -> bool:
        try:
            answer = eval(self._code, _BUILT_IN, keywords)
        except Exception as error:
            given = ", ".join(
                f"{name}={keywords[name]!r}" for name in self._code.co_names if name in keywords
            )
            raise self._error(f"fails{f' for {given}' * bool(given)}: {error}") from None
        if not isinstance(answer, bool):  # "N % bn" would keep just what it was meant to drop
            raise self._error(f"gives {answer!r}, and not true or false. Compare it with something")
        return answer

    def _error(self, text: str) -> SetupError:
        return SetupError(f"the constraint {self._source!r} {text}.")
