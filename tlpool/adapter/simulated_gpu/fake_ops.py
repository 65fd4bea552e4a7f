"""Noticing a torch op that answers meta tensors from its fake implementation, and so asks for no kernel."""

import sys
from collections.abc import Callable
from typing import Any

from tlpool.core.messages import warn

_TORCHS_OWN = ("aten", "prims", "c10d", "_c10d_functional", "quantized")

taken: list[str] = []
on_fake_path: Callable[[str], None] = warn


def install() -> None:
    from torch._library.fake_impl import FakeImplHolder

    # The meta kernel reads this property on every call, also for an op that was registered earlier.
    stock: Any = vars(FakeImplHolder).get("kernel")
    if stock is None:  # older torch has no such property, and then gives no warning
        return

    def kernel(holder: Any) -> Any:
        if sys._getframe(1).f_code.co_name == "meta_kernel":
            _note(holder.qualname)
        return stock.fget(holder)

    FakeImplHolder.kernel = stock.getter(kernel)


def _note(op: str) -> None:
    if op.partition("::")[0] not in _TORCHS_OWN and op not in taken:
        taken.append(op)
        on_fake_path(
            f"The op {op} took its fake path, since its tensors are meta tensors. Any kernel that it uses "
            "on a GPU was not seen. Call the function behind it, or record on a GPU."
        )
