"""The indexer's logits. They are NaN outside a row's range, so that code which reads there fails on the CPU too."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops.paged_indexer_logits import LENGTHS
from .caches import require_pages_inside
from .codes import E4M3, indexer_parts

MAX_PRODUCTS = 1 << 26  # held at once


def as_floats(codes: Tensor) -> Tensor:
    return codes.detach().view(E4M3).float()


def logits_of(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """[T, heads, 128], [T, heads], [L, 128] and [L] give [T, L]. `q` and `keys` are e4m3."""
    return float_logits(as_floats(q), weights, as_floats(keys)).mul_(scales.detach())


def float_logits(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    step = max(1, MAX_PRODUCTS // max(q.shape[1] * len(keys), 1))
    parts = zip(q.split(step), weights.split(step), strict=True)
    return torch.cat([(own[:, None] @ (queries @ keys.T).relu_())[:, 0] for queries, own in parts])


def logits(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, out: Tensor) -> None:
    if out.numel():
        column = torch.arange(len(k), device=q.device)
        outside = (column < starts[:, None]) | (column >= ends[:, None])
        out.copy_(logits_of(q, weights, k, k_scale)).masked_fill_(outside, torch.nan)


def sequences(k_cache: Tensor, block_table: Tensor, lengths: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The codes and the scales of each one's keys."""
    codes, scales = indexer_parts(k_cache)
    for entries, length in zip(block_table, lengths.tolist(), strict=True):
        pages = entries[: -(-length // codes.shape[1])]
        require_pages_inside("k_cache", pages, len(codes))
        yield codes[pages].flatten(0, 1)[:length], scales[pages].view(torch.float32).flatten()[:length]


def paged_logits(
    q: Tensor, k_cache: Tensor, weights: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor, kv_len: int,
    batch_invariant: bool = False,
) -> None:  # fmt: skip
    has_keys = kv_len and out.numel()
    if has_keys or (q.numel() and not q.is_cuda):
        LENGTHS.require_at_most(seq_lens, kv_len)
    rows, weights = out.fill_(torch.nan).unflatten(0, q.shape[:2]), weights.reshape(q.shape[:3])
    for b, (keys, scales) in enumerate(sequences(k_cache, block_table, seq_lens.clamp(min=0)) if has_keys else ()):
        for tokens in torch.arange(q.shape[1], device="cpu").split(1 if batch_invariant else q.shape[1]):
            first_end = len(keys) - q.shape[1] + 1 + int(tokens[0])
            seen = max(first_end + len(tokens) - 1, 0)
            scores = logits_of(q[b].view(torch.uint8)[tokens], weights[b, tokens], keys[:seen], scales[:seen])
            later = torch.ones_like(scores, dtype=torch.bool).triu_(first_end)
            rows[b, tokens, :seen] = scores.masked_fill_(later, torch.nan)
