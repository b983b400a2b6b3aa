"""Qwen's indexer."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..ops._qsa import COMPRESSING, SCORING, Promises
from .indexer import float_logits


class Request(NamedTuple):
    number: int
    rows: range  # its tokens, on the packed axis
    length: int  # with them


class Inputs(NamedTuple):
    x: Tensor  # packed: raw keys [T, D], or raw queries [T, heads, D]
    block_keys: Tensor
    cu_seqlens: Tensor
    seq_lens: Tensor
    norm_weight: Tensor
    cos: Tensor
    sin: Tensor

    def require(self, promises: Promises, longest: int) -> None:
        promises.offsets.require_ascending(self.cu_seqlens, len(self.x))
        promises.lengths.require_at_most(self.seq_lens[self.cu_seqlens.diff() > 0], longest)

    def requests(self) -> Iterator[Request]:
        """Those that bring a token. One that is shorter than its new tokens is padding."""
        spans = pairwise(self.cu_seqlens.tolist())
        for number, ((first, last), length) in enumerate(zip(spans, self.seq_lens.tolist(), strict=True)):
            if 0 < last - first <= length:
                yield Request(number, range(first, last), length)


def inputs_of(call: Any, x: Tensor) -> Inputs:
    return Inputs(x, *(getattr(call, name) for name in Inputs._fields[1:]))


def prepared(x: Tensor, inputs: Inputs, request: int, positions: Tensor, eps: float) -> Tensor:
    """x [n, heads, D], normed and then turned to its n positions."""
    x = x.float()
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * inputs.norm_weight
    cos, sin = ((table[request] if table.dim() > 2 else table)[positions, None] for table in (inputs.cos, inputs.sin))
    pairs = cos.shape[-1]
    low, high, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def compress(call: Any) -> None:
    inputs, recent_keys, ratio, eps = inputs_of(call, call.raw_k), call.recent_keys, call.ratio, call.eps
    if not (call.tokens and call.batch):
        return
    inputs.require(COMPRESSING, call.longest)
    raw_k, slots = inputs.x, recent_keys.shape[1]
    for b, rows, length in inputs.requests():
        past = length - len(rows)
        first, last = past // ratio, length // ratio
        positions = torch.arange(first * ratio, length, device=raw_k.device)
        keys = torch.cat([recent_keys[b, positions[: past % ratio] % slots], raw_k[rows.start : rows.stop]])
        closed = (last - first) * ratio
        pooled = keys[:closed].float().unflatten(0, (last - first, ratio)).mean(1, keepdim=True)
        inputs.block_keys[b, first:last] = prepared(pooled, inputs, b, positions[:closed:ratio], eps)[:, 0]
        if kept := min(len(rows), slots):
            recent_keys[b, positions[-kept:] % slots] = keys[-kept:]


def queries(inputs: Inputs, window: range, ratio: int, eps: float) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each request in a window of rows: its place there, the tokens that each row sees, its queries, its keys."""
    for b, rows, length in inputs.requests():
        origin = rows.stop - length  # the row that position 0 would have
        first, last = max(rows.start, window.start), min(rows.stop, window.stop)
        if first < last:
            positions = torch.arange(first - origin, last - origin, device=inputs.x.device)
            q = prepared(inputs.x[first:last], inputs, b, positions, eps)
            keys = inputs.block_keys[b, : (last - origin) // ratio].float()
            yield slice(first - window.start, last - window.start), positions + 1, q, keys


def score(call: Any) -> None:
    if call.rows and call.batch:
        inputs = inputs_of(call, call.q)
        inputs.require(SCORING, call.kv_len)
        fill_scores(inputs, call.first_row, call.ratio, call.eps, call.out, call.ends, call.lengths)
    else:
        call.ends.zero_()
        call.lengths.zero_()


def fill_scores(
    inputs: Inputs, first_row: int, ratio: int, eps: float, out: Tensor, ends: Tensor, lengths: Tensor
) -> None:
    """It leaves NaN outside a row's range, so that code which reads there fails on the CPU too."""
    out.fill_(torch.nan)
    lengths.zero_()
    for rows, seen, q, keys in queries(inputs, range(first_row, first_row + len(out)), ratio, eps):
        scores = float_logits(q, q.new_full(q.shape[:2], q.shape[2] ** -0.5), keys)
        later = torch.arange(len(keys), device=q.device) >= seen[:, None] // ratio
        out[rows, : len(keys)], lengths[rows] = scores.masked_fill_(later, torch.nan), seen
    ends.copy_(lengths // ratio)


def expand(ratio: int, blocks: Tensor, lengths: Tensor, out: Tensor) -> None:
    """Each row's blocks as tokens, then its tail, then -1."""
    within = torch.arange(ratio, dtype=torch.int32, device=out.device)
    tokens = (blocks[:, :, None] * ratio + within).masked_fill_(blocks[:, :, None] < 0, -1)
    tail = (lengths // ratio * ratio)[:, None] + within[:-1]
    place = (blocks >= 0).sum(1, keepdim=True) * ratio + within[:-1]
    out.fill_(-1)[:, : blocks.shape[1] * ratio] = tokens.flatten(1)
    out.scatter_(1, place, tail.masked_fill_(tail >= lengths[:, None], -1))
