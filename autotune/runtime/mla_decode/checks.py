"""The argument checks of mla_decode, and the description of a call that passes them."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES, require_optional_tensors, require_tensors
from ..attention.rows import check_query
from ..cache.checks import check_cache, holds_scales
from ..cache.layout import ROPE, SCALED_WIDTH, WIDTH
from ..signature import MAX_POSITIONS
from ..tensors import require_tensor, rows_are_aligned, strides
from .signature import Call


def require_types(kv_cache: Any, block_table: Any, seq_lens: Any, out: Any, lse: Any) -> None:
    if not (
        isinstance(kv_cache, Tensor)
        and isinstance(block_table, Tensor)
        and isinstance(seq_lens, Tensor)
        and (out is None or isinstance(out, Tensor))
        and (lse is None or isinstance(lse, Tensor))
    ):
        require_tensors(kv_cache=kv_cache, block_table=block_table, seq_lens=seq_lens)
        require_optional_tensors(out=out, lse=lse)


def check_inputs(q: Tensor, q_rope: Tensor | None, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor) -> None:
    device = q.device
    check_query(q, q_rope, ("batch", "q_len", "heads"))
    if holds_scales(kv_cache):
        raise ValueError(
            f"kv_cache is {SCALED_WIDTH} wide, the layout with a scale for every 128 channels, which sparse_mla reads. "
            f"Use a cache that is {WIDTH} wide: 16-bit, or e4m3 with kv_scale."
        )
    check_cache(kv_cache, q)
    require_tensor("block_table", block_table, [torch.int32], device, (len(q), "max_pages"))
    require_tensor("seq_lens", seq_lens, [torch.int32], device, (len(q),))


def length_bound(kv_cache: Tensor, block_table: Tensor, max_seq_len: int | None) -> int:
    addressed = block_table.shape[1] * kv_cache.shape[1] if len(kv_cache) else 0
    return min(addressed, MAX_POSITIONS, MAX_POSITIONS if max_seq_len is None else max_seq_len)


def describe_call(
    q: Tensor,
    q_rope: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    kv_scale: Tensor | None,
    out: Tensor,
    lse: Tensor,
    causal: bool,
    kv_len: int,
) -> Call:
    """`q_rope` is `q` again for a joined query."""
    (batch, q_len, heads, _), (pages, page_size, _) = q.shape, kv_cache.shape
    cache_strides = strides(kv_cache)[:2]
    aligned = all(map(rows_are_aligned, (q, q_rope, kv_cache, out))) and all(cache_strides)
    return Call._make((
        heads, q_len, heads * q_len, batch, kv_len, page_size, pages,
        DTYPE_NAMES[q.dtype], DTYPE_NAMES[kv_cache.dtype], kv_cache.itemsize,
        bool(causal), aligned, kv_scale is not None, q_rope.shape[3] - ROPE,
        *strides(q)[:3], *strides(q_rope)[:3], *cache_strides, strides(block_table)[0],
        *strides(out)[:3], *strides(lse),
    ))  # fmt: skip
