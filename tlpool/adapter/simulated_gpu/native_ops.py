"""The results of other libraries' C++ operators that have no meta kernel, from which to take their shapes."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from tlpool.adapter.simulated_gpu import invented

_meta = functools.partial(torch.empty, device="meta")


def _attention(q: Any, d_v: int) -> Any:
    return _meta(*q.shape[:-1], d_v, dtype=q.dtype)


def _prefill(call: Any) -> list[Any]:
    return [_attention(call.q, call.d_v), _meta(call.q.shape[:2]), _meta(call.q.shape[:2])]


def _decode(call: Any) -> tuple[Any, ...]:
    batch, queries, heads, _ = call.q.shape
    return _attention(call.q, call.d_v), _meta(batch, heads, queries), None, None


def _logits(call: Any) -> Any:
    keys = call.kv if hasattr(call, "kv") else call.kv_data
    return _meta(len(call.q), call.max_seqlen_k or len(keys))


def _paged_logits(call: Any) -> Any:
    return _meta(call.q.shape[0] * call.q.shape[1], call.max_context_len)


# Of DeepGEMM and FlashMLA, which each server registers under namespaces of its own.
_KNOWN: dict[str, Callable[[Any], Any]] = {
    "fp8_mqa_logits": _logits,
    "fp8_fp4_mqa_logits": _logits,
    "fp8_paged_mqa_logits": _paged_logits,
    "fp8_fp4_paged_mqa_logits": _paged_logits,
    "get_paged_mqa_logits_metadata": lambda call: _meta(call.num_sms + 1, 2, dtype=torch.int32),
    "sparse_prefill_fwd": _prefill,
    "sparse_decode_fwd": _decode,
}


def results(op: Any, named: dict[str, Any], first: Any) -> Any:
    """Meta tensors, by default like its `first` tensor. NotImplemented if its schema gives no basis."""
    if known := _KNOWN.get(op.overloadpacket.__name__):
        return known(SimpleNamespace(**named))
    schema = op._schema
    written = {
        frozenset(each.alias_info.before_set): named.get(each.name)
        for each in schema.arguments
        if each.alias_info and each.alias_info.is_write
    }
    made = []
    for returned in schema.returns:
        given = written.get(frozenset(returned.alias_info.before_set)) if returned.alias_info else None
        if given is None:
            if str(returned.type) not in ("Tensor", "Optional[Tensor]"):
                return NotImplemented
            invented.note(f"the shape of a result of {schema.name}")
            given = torch.empty_like(first, device="meta")
        made.append(given)
    return made[0] if len(made) == 1 else tuple(made) or None
