"""layer_prepare, layer_rows, layer_absorb and layer_expand."""

import math
from typing import Any

import torch
from torch import Tensor

from ..formats import MLA, format_of
from ..layer.promises import LENGTHS, NEW_TOKENS, OFFSETS, PAGES, TOTAL
from ..layer.schedule import Schedule
from .caches import append, gather


def turned(x: Tensor, turns: Tensor, interleaved: bool) -> Tensor:
    """`turns` has 32 cosines and then 32 sines. Each channel stays in its place."""
    axis, (cos, sin) = -1 if interleaved else -2, turns.chunk(2, -1)
    a, b = x.float().unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)


def move_rows(x: Tensor, sources: Tensor | None, turns: Tensor | None, interleaved: bool, out: Tensor) -> None:
    if sources is not None:
        out.copy_(x[sources])
        turns = None if turns is None else turns[sources]
    if turns is not None:
        rope = out[..., -turns.shape[1] :]
        rope.copy_(turned(rope, turns[:, None], interleaved))
    if sources is not None:
        out[sources < 0] = 0


def prepare(call: Any) -> None:
    qkv, bounds, page_size, own = call.qkv, call.cu_seqlens.long(), call.page_size, format_of(call.kv_cache)
    schedule = Schedule._make(getattr(call, name) for name in Schedule._fields)
    counts, token = bounds.diff(), torch.arange(len(qkv), device="cpu")
    lengths = call.seq_lens.long().clamp(min=0) * (counts > 0)
    OFFSETS.require_ascending(bounds, len(qkv))
    NEW_TOKENS.require_at_most(counts, schedule.q_len)
    LENGTHS.require_at_most(lengths, schedule.kv_len)
    expanded = lengths * (counts > schedule.decode_len)
    LENGTHS.require_at_most(expanded, schedule.prefill_len)
    if schedule.passes and not schedule.is_loose:
        TOTAL.require_at_most(expanded.sum(), schedule.total)
    expanded *= expanded <= schedule.total
    expanded *= expanded.cumsum(0) <= schedule.total
    sequence = torch.searchsorted(bounds[1:-1].contiguous(), token, right=True)
    owned, to_end = (token >= bounds[0]) & (token < bounds[-1]), bounds[sequence + 1] - token
    placed = owned & (to_end <= lengths[sequence])
    position = (lengths[sequence] - to_end) * placed
    page = call.block_table[sequence, position // page_size].long()
    if (outside := page[placed & ((page < 0) | (page >= len(call.kv_cache)))]).numel():
        raise PAGES.broken(int(outside[0]))

    coarse, fine = call.frequencies.double().chunk(2)
    angles = position[:, None] * (coarse + fine / 2**32) * (math.tau / 2**32)
    call.turns.copy_(torch.cat([angles.cos(), angles.sin()], 1) * call.rope_factor)
    if call.q_norm is not None:
        q_a = qkv[:, : len(call.q_norm)]
        q_a.copy_(_normed(q_a, call.q_norm, call.eps))
    latent, k_rope = qkv[:, -own.width :].split([own.latent, own.rope], 1)
    slots = page * page_size + position % page_size
    key = _normed(latent, call.kv_norm, call.eps), turned(k_rope, call.turns, call.interleaved)
    append(*key, call.kv_cache, slots.where(placed, -1), call.kv_scale, call.kv_factor)

    if schedule.passes:
        _plan_passes(call.spans, expanded, (expanded - counts).clamp(min=0), len(qkv), schedule)
    if schedule.is_mixed or not schedule.passes:
        call.lengths.copy_(lengths)
        call.places.copy_(((sequence + 1) * schedule.q_len - to_end).where(owned, -1))
    if schedule.is_mixed:
        call.heads[~placed] = 0
        call.decode_lengths.copy_(lengths - expanded)
        if schedule.passes:
            _plan_queries(call.queries, call.spans[:, 0], bounds)
        if not schedule.span:
            _plan_rows(call.sources, bounds, schedule.decode_len)
    elif schedule.passes:
        call.heads[~owned] = 0
    else:
        _plan_rows(call.sources, bounds, schedule.q_len)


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


def _plan_queries(queries: Tensor, key_offsets: Tensor, bounds: Tensor) -> None:
    for own, has_keys in zip(queries, key_offsets.diff() > 0, strict=True):
        own[:] = bounds.clamp(bounds[:-1][has_keys][0], bounds[1:][has_keys][-1]) if has_keys.any() else 0


def _plan_rows(sources: Tensor, bounds: Tensor, rows: int) -> None:
    token = bounds[1:, None] - torch.arange(rows, 0, -1, device="cpu")
    sources.copy_(token.where(token >= bounds[:-1, None], -1).flatten())


def absorb(x: Tensor, weight: Tensor, sources: Tensor, lengths: Tensor, is_back: bool, out: Tensor) -> None:
    is_live = (lengths[:, None] > 0).expand_as(sources).flatten()
    has_token = is_live & (sources.flatten() >= 0)
    tokens = sources.flatten()[has_token]
    if is_back:
        out[tokens] = torch.einsum("thc,hvc->thv", x[has_token].float(), weight.float()).to(out.dtype)
        return
    nope, rope = x[tokens].float().split([weight.shape[1], MLA.rope], 2)
    out[is_live] = 0
    out[has_token] = torch.cat([torch.einsum("thp,hpc->thc", nope, weight.float()), rope], 2).to(out.dtype)


def expand(
    kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, starts: Tensor, kv_scale: Tensor | None, weight: Tensor,
    kv_factor: float, out: Tensor, rope: Tensor,
) -> None:  # fmt: skip
    rows = out.new_empty(int(cu_seqlens[-1]), MLA.width)
    gather(kv_cache, block_table, cu_seqlens, starts, kv_scale, rows, kv_factor)
    out[: len(rows)], rope[: len(rows)] = rows[:, : MLA.latent].float() @ weight.float().T, rows[:, MLA.latent :]
