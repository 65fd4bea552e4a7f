"""Which of its parameters a TileLang kernel may write, read from its TIR."""

from typing import Any

from tilelang import tvm

_WRITE = 2  # in an access mask


def written(func: Any) -> set[int]:
    """Their positions. A use that is not plainly a read counts as a write."""
    tir, memories = tvm.tirx, set()

    def visit(node: Any) -> None:
        if isinstance(node, tir.BufferStore):
            memories.add(node.buffer.data)
        elif isinstance(node, tir.Call):
            name, args = str(getattr(node.op, "name", "")), list(node.args)
            if name.endswith(("region", "access_ptr")):
                mask = args[1] if name.endswith("region") else args[-1]
                if isinstance(mask, tir.IntImm) and not mask.value & _WRITE:
                    return
                args = args[:2] if name.endswith("tvm_access_ptr") else args[:1]
            elif not name.endswith("address_of") and ".tileop." not in name:
                args = [each for each in args if not isinstance(each, tir.BufferLoad)]  # values
            for each in args:
                if isinstance(each, tir.BufferLoad | tir.BufferRegion):
                    memories.add(each.buffer.data)
                elif isinstance(each, tir.Var):
                    memories.add(each)

    tir.stmt_functor.post_order_visit(func.body, visit)
    return {
        position
        for position, var in enumerate(func.params)
        if var not in func.buffer_map or func.buffer_map[var].data in memories
    }
