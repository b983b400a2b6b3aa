"""decode_groups, and the moves of mla_decode_ragged."""

from typing import Any

import torch
from torch import Tensor

from ..ops.decode_groups import OFFSETS
from ..ops.mla_decode import LENGTHS


def first_groups(cu_seqlens: Tensor, span: int) -> Tensor:
    return (cu_seqlens[:-1] + torch.arange(len(cu_seqlens) - 1, device="cpu") * (span - 1)) // span


def plan(call: Any) -> None:
    bounds, span = call.cu_seqlens.long(), call.span
    OFFSETS.require_ascending(bounds, call.tokens)
    LENGTHS.require_at_most(call.seq_lens[bounds.diff() > 0], call.kv_len)
    starts, group = first_groups(bounds, span), torch.arange(call.first, call.first + call.groups, device="cpu")
    sequence = torch.searchsorted(starts[1:], group, right=True)
    ends = (starts - bounds.diff() // -span)[sequence]
    owned, later = (group >= starts[sequence]) & (group < ends), (ends - 1 - group) * span
    token = (bounds[sequence + 1] - later)[:, None] - torch.arange(span, 0, -1, device="cpu")
    call.sources.copy_(token.where(owned[:, None] & (token >= bounds[sequence, None]), -1))
    call.lengths.copy_((call.seq_lens[sequence] - later * call.causal).clamp(min=0) * owned)
    used = -(-int(call.lengths.max()) // max(call.page_size, 1))
    call.table[:, :used] = call.block_table[sequence, :used]


def move(wide: Tensor, narrow: Tensor, sources: Tensor, is_back: bool, wide_out: Tensor, narrow_out: Tensor) -> None:
    has_token = sources >= 0
    for x, out in ((wide, wide_out), (narrow, narrow_out)):
        if is_back:
            out[sources[has_token]] = x[has_token]
        else:
            out.zero_()[has_token] = x[sources[has_token]]
