"""Rewriting the user's code so that a failed assertion on invented values does not end it.

Like `sitecustomize`, this imports only the standard library.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import importlib.machinery
import os
import re
import runpy
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

# A builtin that is called while an AssertionError is handled, and says whether the program goes on.
GOES_ON = "__tlpool_goes_on__"
_CHECKS = re.compile(r"assert|check|compare|verify|validate", re.I)
# A kernel's own assertions are about its parameters, and a callback's code is compared with the real run's.
_KEPT = re.compile(r"jit|prim_func|macro|autotune|register|callback|postproc")
_EXPECTS_AN_ERROR = re.compile(r"raises|suppress", re.I)
_NOT_THE_USERS = ("tlpool", "tilelang", "tvm", "tvm_ffi", "torch", "triton")


class _Tolerating(ast.NodeTransformer):
    changed = False

    def visit_Assert(self, node: ast.stmt) -> ast.stmt:
        self.changed = True
        guard: Any = ast.parse(f"try: pass\nexcept AssertionError:\n if not {GOES_ON}(): raise").body[0]
        for part in ast.walk(guard):
            ast.copy_location(part, node)
        guard.body = [node]
        return guard  # type: ignore[no-any-return]

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        is_check = isinstance(node.value, ast.Call) and _CHECKS.search(_name(node.value))
        return self.visit_Assert(node) if is_check else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        names = [*map(_name, node.decorator_list), *([] if node.name.startswith("test") else [node.name])]
        return node if any(map(_KEPT.search, names)) else self.generic_visit(node)

    def visit_With(self, node: ast.With) -> ast.AST:
        expects = any(_EXPECTS_AN_ERROR.search(_name(item.context_expr)) for item in node.items)
        return node if expects else self.generic_visit(node)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        is_handled = any(each.type and _name(each.type) == "AssertionError" for each in node.handlers)
        return node if is_handled else self.generic_visit(node)


def _name(node: ast.expr) -> str:
    named = node.func if isinstance(node, ast.Call) else node
    return str(getattr(named, "attr", None) or getattr(named, "id", ""))


def rewrite(tree: ast.AST) -> bool:
    """In place. Returns whether anything changed."""
    rewriter = _Tolerating()
    rewriter.visit(tree)
    return rewriter.changed


def install() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        return
    vars(builtins).setdefault(GOES_ON, lambda: False)
    loader: Any = importlib.machinery.SourceFileLoader
    stock = loader.get_code

    def get_code(self: Any, name: str) -> Any:
        is_own = name.partition(".")[0] not in _NOT_THE_USERS and not _is_installed(self.path)
        return (is_own and _compiled(self.get_data(self.path), self.path)) or stock(self, name)

    loader.get_code = get_code
    # A spawned process runs its parent's script through runpy, which calls `compile` itself.
    vars(runpy)["compile"] = lambda source, file, mode: (
        _compiled(source, file) or compile(source, file, mode, 0, True)
    )
    sys.addaudithook(_run_main)


@functools.lru_cache(None)
def _is_installed(path: str) -> bool:
    folder = os.path.dirname(path)
    if folder == os.path.dirname(os.__file__) or folder.endswith(("/site-packages", "/dist-packages")):
        return True
    with contextlib.suppress(OSError):
        if folder in sys.path[1:] and any(name.endswith(".dist-info") for name in os.listdir(folder)):
            return True
    return folder != path and _is_installed(folder)


def _compiled(source: Any, file: str) -> CodeType | None:
    """None if Python may as well compile it. Such code is never saved as bytecode."""
    with contextlib.suppress(SyntaxError, ValueError, RecursionError):
        if _CHECKS.search(os.fsdecode(source)) and rewrite(tree := ast.parse(source, file)):
            return compile(tree, file, "exec", dont_inherit=True)
    return None


def _run_main(event: str, args: tuple[Any, ...]) -> None:
    """Python has no other hook between naming a script and running it."""
    if event not in ("cpython.run_file", "cpython.run_command") or sys.flags.inspect:
        return
    main, code = vars(sys.modules["__main__"]), None
    if event == "cpython.run_command":
        code = _compiled(args[0], "<string>")
    elif os.path.isfile(args[0]) and os.access(args[0], os.R_OK):
        loader = importlib.machinery.SourceFileLoader("__main__", args[0])
        if code := _compiled(loader.get_data(args[0]), args[0]):
            main.update(__file__=args[0], __cached__=None, __loader__=loader)
    if not code:
        return
    try:
        # Only code that is run from text makes Python end by SIGINT after a KeyboardInterrupt.
        exec("exec(code, main)", {"code": code, "main": main})
    except SystemExit:
        raise
    except BaseException as error:
        trace: Any = error.__traceback__
        sys.excepthook(type(error), error.with_traceback(trace.tb_next.tb_next), trace.tb_next.tb_next)
        sys.exit(130 if isinstance(error, KeyboardInterrupt) else 1)
    sys.exit()


_run_main.__cantrace__ = True  # type: ignore[attr-defined]  # for debuggers and profilers
