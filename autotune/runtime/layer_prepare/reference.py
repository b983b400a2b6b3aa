"""layer_prepare in PyTorch, for CPU tensors."""

import math

import torch
from torch import Tensor

from ..attention.rotary import turned
from ..cache.layout import LATENT, ROPE, WIDTH
from ..cache.store import store_rows
from ..layer.promises import LENGTHS, NEW_TOKENS, OFFSETS, PAGES, TOTAL
from .signature import Schedule
from .tensors import Absorbed, Expanded, Inputs


def prepare(
    inputs: Inputs, outputs: Expanded | Absorbed, schedule: Schedule, interleaved: bool,
    kv_scale: Tensor | None, eps: float, rope_factor: float, kv_factor: float,
) -> None:  # fmt: skip
    qkv, bounds, page_size = inputs.qkv, inputs.cu_seqlens.long(), inputs.kv_cache.shape[1]
    counts, token = bounds.diff(), torch.arange(len(qkv), device="cpu")
    lengths = inputs.seq_lens.long().clamp(min=0) * (counts > 0)
    OFFSETS.require_ascending(bounds, len(qkv))
    NEW_TOKENS.require_at_most(counts, schedule.q_len)
    LENGTHS.require_at_most(lengths, schedule.kv_len)
    if schedule.passes:
        TOTAL.require_at_most(lengths.sum(), schedule.total)
    sequence = torch.searchsorted(bounds[1:-1].contiguous(), token, right=True)
    owned, to_end = (token >= bounds[0]) & (token < bounds[-1]), bounds[sequence + 1] - token
    placed = owned & (to_end <= lengths[sequence])
    position = (lengths[sequence] - to_end) * placed
    page = inputs.block_table[sequence, position // page_size].long()
    if (outside := page[placed & ((page < 0) | (page >= len(inputs.kv_cache)))]).numel():
        raise PAGES.broken(int(outside[0]))

    coarse, fine = inputs.frequencies.double().chunk(2)
    angles = position[:, None] * (coarse + fine / 2**32) * (math.tau / 2**32)
    outputs.turns.copy_(torch.cat([angles.cos(), angles.sin()], 1) * rope_factor)
    if inputs.q_norm is not None:
        q_a = qkv[:, : len(inputs.q_norm)]
        q_a.copy_(_normed(q_a, inputs.q_norm, eps))
    latent, k_rope = qkv[:, -WIDTH:].split([LATENT, ROPE], 1)
    slots = page * page_size + position % page_size
    key = _normed(latent, inputs.kv_norm, eps), turned(k_rope, outputs.turns, interleaved)
    store_rows(*key, inputs.kv_cache, slots.where(placed, -1), kv_scale, kv_factor)

    if isinstance(outputs, Expanded):
        outputs.heads[~owned] = 0
        _plan_passes(outputs.spans, lengths, (lengths - counts).clamp(min=0), len(qkv), schedule)
    else:
        outputs.lengths.copy_(lengths)
        outputs.places.copy_(((sequence + 1) * schedule.q_len - to_end).where(owned, -1))
        outputs.sources.fill_(-1)[outputs.places[owned]] = token[owned].int()


def _normed(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def _plan_passes(spans: Tensor, lengths: Tensor, contexts: Tensor, tokens: int, schedule: Schedule) -> None:
    spans[:, 0, 0] = 0
    if schedule.passes == 1:
        spans[0, 0, 1:], spans[0, 1, :-1] = lengths.cumsum(0), 0
        return
    spans[0, 0, 1:], spans[0, 1, :-1] = (lengths - contexts).cumsum(0), contexts
    for number in range(1, schedule.passes):
        reach = contexts.cumsum(0) - (number - 1) * schedule.chunk
        spans[number, 0, 1:] = reach.clamp(0, schedule.rows(number, tokens))
        spans[number, 1, :-1] = (contexts - reach).clamp(min=0).minimum(contexts)
