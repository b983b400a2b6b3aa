"""layer_index."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from ..formats import INDEX
from .codes import quantized
from .groups import first_groups
from .layer import turned

EPS = 1e-6


def index(call: Any) -> None:
    firsts = _plan_groups(call)
    places = call.places.long()
    sequence, to_end = places.clamp(min=0) // call.q_len, call.q_len - places % call.q_len
    position = call.lengths[sequence] - to_end
    placed = (places >= 0) & (position >= 0)
    sequence, to_end, position = sequence[placed], to_end[placed], position[placed]
    page = call.block_table[sequence, position // call.page_size]
    slots = (page * call.page_size + position % call.page_size).where(page >= 0, -1)
    rows = (firsts - call.cu_seqlens.diff() // -call.span)[sequence] * call.span - to_end
    call.slots.fill_(-1)[placed] = slots.int()
    call.rows.fill_(call.groups * call.span - 1)[placed] = rows.int()

    key, weights = call.kw[placed].float().split([INDEX.width, call.heads], 1)
    key = layer_norm(key, [INDEX.width], call.norm[0], call.norm[1], EPS)
    q, turns = call.q[placed].float(), call.turns[placed]
    call.keys[placed] = mixed(key, turns, call).to(call.keys.dtype)
    codes, scales = quantized(mixed(q, turns[:, None], call), call.ue8m0)
    call.codes.view(torch.uint8).flatten(0, 1)[rows] = codes.view(torch.uint8)
    call.weights.flatten(0, 1)[rows] = weights * call.weight_factor * scales[..., 0]


def mixed(x: Tensor, turns: Tensor, call: Any) -> Tensor:
    """RoPE on the first channels, and then any Hadamard transform."""
    rope = turns.shape[-1]
    x = torch.cat([turned(x[..., :rope], turns, call.interleaved), x[..., rope:]], -1)
    if not call.hadamard:
        return x
    for _ in range(INDEX.width.bit_length() - 1):  # a product's order of summing would follow the batch
        even, odd = x[..., ::2], x[..., 1::2]
        x = torch.cat([even + odd, even - odd], -1)
    return x.mul_(INDEX.width**-0.5)


def _plan_groups(call: Any) -> Tensor:
    """Gives each sequence's first group."""
    span, counts = call.span, call.cu_seqlens.diff().tolist()
    firsts = first_groups(call.cu_seqlens, span)
    call.group_lengths.zero_()
    call.ends.zero_()
    call.seq_ids.copy_(torch.arange(call.groups, device="cpu")[:, None])
    for sequence, (first, length) in enumerate(zip(firsts.tolist(), call.lengths.tolist(), strict=True)):
        count, groups = counts[sequence], -(-counts[sequence] // span)
        own, to_end = slice(first, first + groups), torch.arange(groups * span, 0, -1, device="cpu").view(-1, span)
        call.ends[own] = (length - to_end + 1).clamp(min=0) * (to_end <= count)
        call.group_lengths[own] = call.ends[own, -1]
        call.group_table[own] = call.block_table[sequence, : call.table_width]
    return firsts
