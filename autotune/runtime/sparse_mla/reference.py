"""sparse_mla in float32 PyTorch. It serves CPU tensors, and the accuracy gate takes its answers from it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ..attention.softmax import MAX_SCORES, Piece, attended
from ..cache.checks import holds_scales
from ..cache.layout import LATENT, ROPE, WIDTH
from ..cache.scaled import unpacked_rows


def as_pages(kv: Tensor) -> Tensor:
    return kv if kv.dim() == 3 else kv[:, None]


def pieces(q: Tensor, kv: Tensor, indices: Tensor, softmax_scale: float) -> Iterator[Piece]:
    """Each token is a sequence of its own. `q` is the joined query."""
    pages = as_pages(kv.view(torch.uint8) if holds_scales(kv) else kv)
    step = max(1, MAX_SCORES // (indices.shape[1] * max(q.shape[1], WIDTH)))
    for tokens in (slice(first, first + step) for first in range(0, len(q), step)):
        slots = indices[tokens].long()
        hidden = (slots < 0) | (slots >= pages.shape[:2].numel())
        slots = slots.masked_fill(hidden, 0)
        rows = pages[slots // pages.shape[1], slots % pages.shape[1]]
        keys = (unpacked_rows(rows, q.dtype) if holds_scales(kv) else rows).float().masked_fill_(hidden[..., None], 0)
        yield attended((tokens, slice(None)), q[tokens].float() * softmax_scale, keys, hidden[:, None])


def reference(
    q: Tensor, q_rope: Tensor, kv: Tensor, indices: Tensor, out: Tensor, lse: Tensor, softmax_scale: float
) -> None:
    """With no row or no key it only fills the outputs, which is as good on a GPU."""
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        out.zero_()
        lse.fill_(-torch.inf)
        if q.numel() and kv.numel() and indices.numel():
            for piece in pieces(torch.cat([q[..., :LATENT], q_rope[..., -ROPE:]], -1), kv, indices, softmax_scale):
                piece.put(out[:, None], piece.out)
                piece.put(lse[:, None], piece.lse)
