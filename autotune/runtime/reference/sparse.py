"""sparse_mla."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..formats import format_of
from .codes import unpacked_rows
from .softmax import MAX_SCORES, Piece, attended, joined


def pieces(q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float, alone: bool = False) -> Iterator[Piece]:
    """Each token is a sequence of its own. `q` is the joined query."""
    own, pages = format_of(kv), kv if kv.dim() == 3 else kv[:, None]
    pages = pages.view(torch.uint8) if own.holds_scales else pages
    step = 1 if alone else max(1, MAX_SCORES // (indices.shape[1] * max(q.shape[1], own.width)))
    for tokens in (slice(first, first + step) for first in range(0, len(q), step)):
        slots = indices[tokens].long()
        hidden = (slots < 0) | (slots >= pages.shape[:2].numel())
        slots = slots.masked_fill(hidden, 0)
        rows = pages[slots // pages.shape[1], slots % pages.shape[1]]
        keys = (unpacked_rows(rows, q.dtype) if own.holds_scales else rows).float().masked_fill_(hidden[..., None], 0)
        yield attended((tokens, slice(None)), q[tokens].float() * softmax_scale, keys, hidden[:, None])


def attend(
    q: Tensor, q_rope: Tensor, kv: Tensor, indices: Tensor, out: Tensor, lse: Tensor, softmax_scale: float,
    batch_invariant: bool = False,
) -> None:  # fmt: skip
    out.zero_()
    lse.fill_(-torch.inf)
    if q.numel() and kv.numel() and indices.numel():
        for piece in pieces(joined(q, q_rope, out), kv, indices, softmax_scale, batch_invariant):
            piece.put(out[:, None], piece.out)
            piece.put(lse[:, None], piece.lse)
