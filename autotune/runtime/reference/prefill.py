"""mla_prefill and merge_states."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from ..formats import MLA
from ..promises import offsets_ascend
from ..scalars import checked_scale
from .codes import E4M3
from .softmax import MAX_SCORES, Piece, attended


def spans(of: str, cu_seqlens: Tensor, rows: int) -> list[tuple[int, int]]:
    offsets_ascend("mla_prefill", f"cu_seqlens_{of}", of).require_ascending(cu_seqlens, rows)
    return list(itertools.pairwise(cu_seqlens.tolist()))


def by_head(rows: Tensor) -> Tensor:
    """[tokens, heads, ...] as [heads, tokens, 1, ...]. In a piece, heads take the place of sequences."""
    return rows.transpose(0, 1).unsqueeze(2)


def _real(rows: Tensor, scale: float) -> Tensor:
    return (rows.view(E4M3) if rows.itemsize == 1 else rows).float().transpose(0, 1) * scale


def pieces(
    q: Tensor, k: Tensor, k_rope: Tensor | None, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    score_scale: float, value_scale: float, causal: bool,
) -> Iterator[Piece]:  # fmt: skip
    """The attention of every row that sees a key. `k_rope` is [keys, 1, 64], or None where `k` holds it."""
    sequences = zip(spans("q", cu_seqlens_q, len(q)), spans("k", cu_seqlens_k, len(v)), strict=True)
    for (q_start, q_end), (k_start, k_end) in sequences:
        if q_start == q_end or k_start == k_end:
            continue
        keys, values = _real(k[k_start:k_end], 1), _real(v[k_start:k_end], value_scale)
        if k_rope is not None:
            keys = torch.cat([keys, _real(k_rope[k_start:k_end], 1).expand(len(keys), -1, MLA.rope)], -1)
        length = k_end - k_start
        step = max(1, MAX_SCORES // (len(keys) * length))
        for first in range(max(q_start, q_end - length) if causal else q_start, q_end, step):
            last = min(first + step, q_end)
            seen = length - causal * (q_end - 1 - torch.arange(first, last, device=q.device))
            most = length - causal * (q_end - last)
            hidden = torch.arange(most, device=q.device) >= seen[:, None]
            queries = _real(q[first:last], score_scale)
            yield attended((slice(None), slice(first, last)), queries, keys[:, :most], hidden, values[:, :most])


def prefill(
    q: Tensor, k: Tensor, k_rope: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    q_scale: Tensor | None, k_scale: Tensor | None, v_scale: Tensor | None, out: Tensor, lse: Tensor,
    softmax_scale: float, v_factor: float, causal: bool,
) -> None:  # fmt: skip
    if not lse.numel():
        return
    if q.is_cuda:
        _without_keys(len(k), cu_seqlens_q, cu_seqlens_k, out, lse)
        return
    given = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    of_q, of_k, of_v = (1.0 if scale is None else checked_scale(name, scale.item()) for name, scale in given.items())
    rope = None if k.shape[2] == q.shape[2] else k_rope.view(len(k), 1, MLA.rope)
    spans("k", cu_seqlens_k, len(v))  # both are checked before anything is written
    for start, end in spans("q", cu_seqlens_q, len(q)):
        out[start:end], lse[start:end] = 0, -torch.inf
    scales = softmax_scale * of_q * of_k, v_factor * of_v
    for piece in pieces(q, k, rope, v, cu_seqlens_q, cu_seqlens_k, *scales, causal):
        piece.put(by_head(out), piece.out)
        piece.put(by_head(lse), piece.lse)


def _without_keys(keys: int, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, out: Tensor, lse: Tensor) -> None:
    """For a GPU call that has nothing to attend to. It never waits for the device, so bad offsets only give NaN."""
    row = torch.arange(len(out), device=out.device)[:, None]
    inside = (cu_seqlens_q[0] <= row) & (row < cu_seqlens_q[-1])
    out.masked_fill_(inside[..., None], 0)
    lse.masked_fill_(inside, -torch.inf)
    offsets = torch.cat([cu_seqlens_q.new_zeros(1), cu_seqlens_q, cu_seqlens_q.new_full((1,), len(out))])
    is_broken = (offsets[1:] < offsets[:-1]).any() | (cu_seqlens_k < 0).any() | (cu_seqlens_k > keys).any()
    for result in (out, lse):
        result.masked_fill_(is_broken, torch.nan)


def merge(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor, within: Tensor | None = None
) -> None:
    if within is not None:
        own = slice(int(within[0]), int(within[-1]))
        out_a, lse_a, out_b, lse_b, out, lse = (x[:, own] for x in (out_a, lse_a, out_b, lse_b, out, lse))
    logs = torch.stack([lse_a, lse_b])
    empty = logs.isinf()
    logs.masked_fill_(empty, -torch.inf)
    terms = logs.softmax(0)[..., None] * torch.stack([out_a, out_b])
    out.copy_(terms.masked_fill_(empty[..., None], 0).sum(0))
    lse.copy_(logs.logsumexp(0))
