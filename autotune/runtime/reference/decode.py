"""mla_decode."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops.mla_decode import LENGTHS
from .caches import cpu_scale, require_pages_inside
from .softmax import MAX_SCORES, Piece, attended, joined, see_no_key

FREE_PADDING = 8192  # keys: a piece may be padded to this many, or else to twice its own


def decode(
    q: Tensor, q_rope: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, kv_scale: Tensor | None,
    out: Tensor, lse: Tensor, softmax_scale: float, kv_factor: float, causal: bool, kv_len: int,
    batch_invariant: bool = False,
) -> None:  # fmt: skip
    if not (kv_len and out.numel()):
        see_no_key(LENGTHS, seq_lens, kv_len, out, lse)
        return
    LENGTHS.require_at_most(seq_lens, kv_len)
    out.zero_()
    lse.fill_(-torch.inf)
    attend, scales = lone_pieces if batch_invariant else pieces, (softmax_scale, float(cpu_scale(kv_scale, kv_factor)))
    for piece in attend(joined(q, q_rope, out), kv_cache, block_table, seq_lens.clamp(min=0), *scales, causal):
        piece.put(out, piece.out)
        piece.put(lse, piece.lse)


def pieces(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, lengths: Tensor, softmax_scale: float, scale: float, causal: bool
) -> Iterator[Piece]:
    """The attention of every sequence that has a key. `q` is the joined query, and `scale` the cache's."""
    _, q_len, heads, _ = q.shape
    for members, longest in _similar_lengths(lengths.tolist()):
        sequences = torch.tensor(members, device=q.device)
        length, position = lengths[sequences, None], torch.arange(longest, device=q.device)
        keys = _gather(kv_cache, block_table, sequences, position, position < length).mul_(scale)
        step = max(1, MAX_SCORES // (len(members) * heads * longest))
        for first in range(0, q_len, step):
            place = sequences, slice(first, first + step)
            later_tokens = torch.arange(q_len - 1, -1, -1, device=q.device)[place[1]].repeat_interleave(heads)
            seen = (length - later_tokens * causal)[..., None]
            queries = q[place].flatten(1, 2).float() * softmax_scale
            yield attended(place, queries, keys, position >= seen)


def lone_pieces(
    q: Tensor, kv_cache: Tensor, block_table: Tensor, lengths: Tensor, softmax_scale: float, scale: float, causal: bool
) -> Iterator[Piece]:
    """The same, with each token as a call of its own, so that no sum's order follows the rest of the batch."""
    batch, q_len = q.shape[:2]
    for sequence, token in itertools.product(range(batch), range(q_len)):
        own = slice(sequence, sequence + 1)
        place, seen = (own, slice(token, token + 1)), lengths[own] - (q_len - 1 - token) * causal
        for piece in pieces(q[place], kv_cache, block_table[own], seen, softmax_scale, scale, causal=False):
            yield piece._replace(place=place)


def _similar_lengths(lengths: list[int]) -> Iterator[tuple[list[int], int]]:
    """Groups of sequences to handle as one batch, each with its greatest length."""
    members: list[int] = []
    longest = total = 0
    for sequence in sorted((i for i, length in enumerate(lengths) if length > 0), key=lambda i: -lengths[i]):
        padded, total = (len(members) + 1) * longest, total + lengths[sequence]
        if padded > max(FREE_PADDING, min(2 * total, 8 * FREE_PADDING)):
            yield members, longest
            members, total = [], lengths[sequence]
        members.append(sequence)
        longest = lengths[members[0]]
    if members:
        yield members, longest


def _gather(kv_cache: Tensor, block_table: Tensor, sequences: Tensor, position: Tensor, used: Tensor) -> Tensor:
    page_count, page_size, _ = kv_cache.shape
    pages = block_table[sequences[:, None], position // page_size].where(used, 0)
    require_pages_inside("kv_cache", pages, page_count)
    if kv_cache.itemsize == 1:
        rows = kv_cache.view(torch.uint8)[pages, position % page_size].view(torch.float8_e4m3fn)
    else:
        rows = kv_cache[pages, position % page_size]
    return rows.float().masked_fill_(~used[..., None], 0)
