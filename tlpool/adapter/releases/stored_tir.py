"""Loading a kernel's TIR from JSON, so that it lowers as it would have where it was made."""

import json
from typing import Any

import tilelang
from tilelang import tvm

from tlpool.adapter import upstream
from tlpool.adapter.releases import known

_LAYOUTS = ("tl.Layout", "tl.Fragment")
_EXPRESSIONS = ("forward_index", "forward_thread")


def load(text: str) -> Any:
    """Before 0.1.16, a layout's indices are variables that the whole process shares.

    JSON makes new ones of the same names, whose ranges lowering would not know.
    """
    if not known.is_between(tilelang.__version__, last="0.1.15") or not any(map(text.__contains__, _LAYOUTS)):
        return tvm.ir.load_json(text)
    func, layouts, variables = _with_its_layouts_and_variables(text)
    own = set(tvm.tirx.analysis.undefined_vars(func.body))  # a dynamic size may have any name
    replicas = tilelang.Fragment((1,), forward_thread_fn=lambda _, replica: replica, replicate=2).thread
    for layout in layouts:
        shared = {var.name: var for var in (replicas, *layout.get_forward_vars())}
        _substitute(layout, {var: shared[var.name] for var in variables - own if var.name in shared})
    return func


def _with_its_layouts_and_variables(text: str) -> tuple[Any, Any, set[Any]]:
    """TVM's visitors do not look into annotations, which is where layouts are."""
    graph = json.loads(text)
    nodes, count = graph["nodes"], len(graph["nodes"])
    layouts, variables = (
        [index for index, node in enumerate(nodes) if node["type"] in kinds]
        for kinds in (_LAYOUTS, ("tirx.Var",))
    )
    arrays = layouts, variables, [graph["root_index"], count, count + 1]
    nodes += [{"type": "ffi.Array", "data": items} for items in arrays]
    loaded = tvm.ir.load_json(json.dumps({**graph, "root_index": count + 2}))
    return loaded[0], loaded[1], set(loaded[2])


def _substitute(layout: Any, variables: dict[Any, Any]) -> None:
    """In place, as TVM's loader sets a field. A new layout would simplify its expressions once more."""
    for kind in (tilelang.Layout, tilelang.Fragment):
        for field in upstream.get("Layout.__tvm_ffi_type_info__", kind).fields:
            if isinstance(layout, kind) and field.name in _EXPRESSIONS:
                old = field.getter(layout)
                if isinstance(old, tvm.ir.PrimExpr):
                    field.setter(layout, tvm.tirx.stmt_functor.substitute(old, variables))
                else:
                    field.setter(layout, [tvm.tirx.stmt_functor.substitute(each, variables) for each in old])
