"""sparse_gqa and append_kv_int8."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..ops import append_kv_int8
from ..ops.sparse_gqa import LENGTHS
from ..signature import MAX_POSITIONS
from .softmax import MAX_SCORES, Piece, attended, see_no_key

SHARED_SPREAD = 8  # tokens multiply the whole cache together where it is at most this many lists long


def seen_by(seq_lens: Tensor, q_len: int) -> Tensor:
    """[batch, q_len, 1]: one more than each token's own position."""
    later_tokens = torch.arange(q_len - 1, -1, -1, device=seq_lens.device)
    return (seq_lens.long().clamp(min=0)[:, None] - later_tokens)[..., None]


def visible(indices: Tensor, seq_lens: Tensor | None, capacity: int) -> Tensor:
    """The indices, with -1 for each that is skipped."""
    seen = min(capacity, MAX_POSITIONS) if seq_lens is None else seen_by(seq_lens, indices.shape[1])
    return indices.long().masked_fill((indices < 0) | (indices >= seen), -1)


def occurrences(positions: Tensor, capacity: int) -> Tensor:
    """How often each list, along the last dimension, names each position. It leaves out -1."""
    counts = positions.new_zeros((*positions.shape[:-1], capacity), dtype=torch.float32)
    return counts.scatter_add_(-1, positions.clamp(min=0), (positions >= 0).float())


def _distinct(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each list with -1 in place of its repeats, and how often it named what is left."""
    ordered = positions.sort().values.contiguous()
    first, end = (torch.searchsorted(ordered, ordered, side=side) for side in ("left", "right"))
    kept = (ordered >= 0) & (first == torch.arange(ordered.shape[-1], device=ordered.device))
    return ordered.masked_fill(~kept, -1), ((end - first) * kept).float()


def _gather(cache: Tensor, scale: Tensor | None, kv_head: int, positions: Tensor) -> Tensor:
    """[sequences * lists, keys, head_dim] for positions [sequences, lists, keys], with zeros for -1."""
    sequence = torch.arange(len(cache), device=cache.device)[:, None, None]
    rows = cache[:, kv_head][sequence, positions.clamp(min=0)].float().masked_fill_(positions[..., None] < 0, 0)
    return (rows if scale is None else rows.mul_(scale[kv_head])).flatten(0, 1)


def _can_share(v_cache: Tensor, positions: Tensor) -> bool:
    """A weight of zero does not hide a value that is not finite from the tokens that do not list it."""
    (_, q_len, k), capacity = positions.shape, v_cache.shape[2]
    if capacity > min(q_len, SHARED_SPREAD) * k:
        return False
    unlisted = occurrences(positions.flatten(1), capacity) == 0
    return bool((v_cache.isfinite().all(-1) | unlisted[:, None]).all())


def pieces(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor, softmax_scale: float,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, seq_lens: Tensor | None = None,
) -> Iterator[Piece]:  # fmt: skip
    """Each has one KV head's group. Either its tokens share all the keys that they list, or each gathers its own."""
    (batch, q_len, heads, head_dim), (_, kv_heads, capacity, _) = q.shape, k_cache.shape
    group, all_positions = heads // kv_heads, visible(indices, seq_lens, capacity)
    shared = _can_share(v_cache, all_positions)
    per_token = capacity * group if shared else indices.shape[2] * max(group, head_dim)
    token_step = max(1, MAX_SCORES // per_token)
    batch_step = max(1, MAX_SCORES // max(per_token * q_len, shared * capacity * head_dim))
    for first, start in itertools.product(range(0, batch, batch_step), range(0, q_len, token_step)):
        sequences, tokens = slice(first, first + batch_step), slice(start, start + token_step)
        positions = all_positions[sequences, tokens]
        if shared:
            counts = occurrences(positions, max(int(positions.max()), 0) + 1)
            positions = torch.arange(counts.shape[2], device=q.device).where(counts.any(1, keepdim=True), -1)
            counts = counts.repeat_interleave(group, 1)
        else:
            positions, counts = _distinct(positions)
            counts = counts.flatten(0, 1)[:, None]
        for kv_head in range(kv_heads):
            place = sequences, tokens, slice(kv_head * group, (kv_head + 1) * group)
            keys = _gather(k_cache[sequences], k_scale, kv_head, positions)
            values = _gather(v_cache[sequences], v_scale, kv_head, positions)
            queries = q[place].reshape(len(keys), -1, head_dim).float() * softmax_scale
            yield attended(place, queries, keys, counts == 0, values, counts)


def attend(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, indices: Tensor,
    k_scale: Tensor | None, v_scale: Tensor | None, seq_lens: Tensor | None,
    out: Tensor, lse: Tensor, softmax_scale: float,
) -> None:  # fmt: skip
    if not (q.numel() and k_cache.numel() and indices.numel()):
        see_no_key(LENGTHS, seq_lens, min(k_cache.shape[2], MAX_POSITIONS), out, lse)
        return
    if seq_lens is not None:
        LENGTHS.require_at_most(seq_lens, k_cache.shape[2])
    require_positive(k_scale=k_scale, v_scale=v_scale)
    for piece in pieces(q, k_cache, v_cache, indices, softmax_scale, k_scale, v_scale, seq_lens):
        piece.put(out, piece.out)
        piece.put(lse, piece.lse)


def append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, seq_lens: Tensor, k_scale: Tensor, v_scale: Tensor
) -> None:
    if not k.numel():
        return
    require_positive(k_scale=k_scale, v_scale=v_scale)
    append_kv_int8.LENGTHS.require_at_most(seq_lens, k_cache.shape[2])
    positions = seq_lens.long()[:, None] + torch.arange(-k.shape[1], 0, device=k.device)
    sequence, token = (positions >= 0).nonzero(as_tuple=True)
    for new, cache, scale in ((k, k_cache, k_scale), (v, v_cache, v_scale)):
        codes = (new[sequence, token].float() / scale).clamp_(-128, 127).nan_to_num_(0).round_()
        cache[sequence, :, positions[sequence, token]] = codes.to(torch.int8)


def require_positive(**scales: Tensor | None) -> None:
    for name, scale in scales.items():
        if scale is not None and (bad := scale[~((scale > 0) & scale.isfinite())]).numel():
            raise ValueError(f"{name} must be positive and finite, but it holds {bad[0].item()}")
