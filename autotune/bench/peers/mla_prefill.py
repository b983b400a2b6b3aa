"""The peers of mla_prefill. All take 16-bit inputs with K joined, and most only sequences of one length."""

import functools
from typing import Any

import torch
from torch import Tensor

from . import PeerCall


def _batched(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, **_: Any) -> list[Tensor]:
    """q, k and v as [batch, length, heads, width], or none of them if the lengths differ."""
    if q.itemsize == 1 or any(len(offsets.diff().unique()) > 1 for offsets in (cu_seqlens_q, cu_seqlens_k)):
        return []
    return [rows.unflatten(0, (len(cu_seqlens_q) - 1, -1)) for rows in (q, k, v)]


def flash_attention_packed(
    library: Any, q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    softmax_scale: float, **_: Any,
) -> PeerCall | None:  # fmt: skip
    if q.itemsize == 1:
        return None
    bounds = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": int(cu_seqlens_k.diff().max())}
    packed = functools.partial(library.flash_attn_varlen_func, q, k, v, cu_seqlens_q, cu_seqlens_k, **bounds)
    return lambda: packed(softmax_scale=softmax_scale, causal=True)


def flash_attention(library: Any, softmax_scale: float, **tensors: Any) -> PeerCall | None:
    if not (batched := _batched(**tensors)):
        return None
    options = {"softmax_scale": softmax_scale, "causal": True, "num_splits": 1}
    return lambda: library.flash_attn_with_kvcache(*batched, **options).flatten(0, 1)


def flashinfer(library: Any, softmax_scale: float, **tensors: Any) -> PeerCall | None:
    if not (batched := _batched(**tensors)) or len(batched[0]) > 1:
        return None
    alone = [rows[0] for rows in batched]
    return lambda: library.single_prefill_with_kv_cache(*alone, causal=True, sm_scale=softmax_scale, backend="fa3")


def cudnn(library: Any, softmax_scale: float, **tensors: Any) -> PeerCall | None:
    """Through torch, whose mask aligns to a sequence's start. So there may be no earlier keys."""
    if not (batched := _batched(**tensors)) or batched[0].shape != batched[1].shape:
        return None
    q, k, v = (rows.transpose(1, 2) for rows in batched)

    def attend() -> Tensor:
        with library.sdpa_kernel(library.SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=softmax_scale)
        return out.transpose(1, 2).flatten(0, 1)

    return attend
