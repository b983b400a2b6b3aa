"""Attention over gathered keys."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import MLA
from ..promises import Promise

MAX_SCORES = 1 << 26  # in one piece

Place = tuple[Tensor | slice, ...]  # of [batch, q_len], or of [batch, q_len, heads]


class Piece(NamedTuple):
    """Some query tokens of some sequences. Its rows are (token, head), and its keys are padded with zeros."""

    place: Place
    queries: Tensor  # [sequences, rows, width], times the softmax scale
    keys: Tensor  # [sequences, keys, width], times the cache's scale
    weights: Tensor  # [sequences, rows, keys]
    out: Tensor  # [sequences, rows, the values' width]
    lse: Tensor  # [sequences, rows]
    values: Tensor  # [sequences, keys, their width]
    counts: Tensor | None  # how often each row has each key, where that can be more than once. The weights include it.

    def put(self, target: Tensor, rows: Tensor) -> None:
        """Stores a result for each row of this piece in `target`, which is [batch, q_len, heads, ...]."""
        target[self.place] = rows.reshape(target[self.place].shape).to(target.dtype)


def joined(q: Tensor, q_rope: Tensor, out: Tensor) -> Tensor:
    """From a Pair as a plan gets it."""
    return q if q.shape[-1] > out.shape[-1] else torch.cat([q, q_rope], -1)


def attended(
    place: Place, queries: Tensor, keys: Tensor, hidden: Tensor,
    values: Tensor | None = None, counts: Tensor | None = None,
) -> Piece:  # fmt: skip
    """`hidden` says which keys each row does not see. Without `values`, they are the keys' latent channels."""
    values = keys[..., : MLA.latent] if values is None else values
    scores = (queries @ keys.mT).masked_fill_(hidden, -torch.inf)
    top = scores.amax(-1, keepdim=True).masked_fill_(hidden.all(-1, keepdim=True), 0)
    weights = scores.sub_(top).exp_()
    if counts is not None:
        weights *= counts
    total = weights.sum(-1, keepdim=True)
    weights /= total.clamp(min=1)  # the top key alone gives 1, and a row with no key gives 0
    return Piece(place, queries, keys, weights, weights @ values, (top + total.log())[..., 0], values, counts)


def see_no_key(promise: Promise, seq_lens: Tensor | None, bound: int, out: Tensor, lse: Tensor) -> None:
    """For a call too empty for a kernel. It never waits for a GPU, where a length over the bound gives NaN."""
    if seq_lens is not None and not out.is_cuda:
        promise.require_at_most(seq_lens, bound)
    out.zero_()
    lse.fill_(-torch.inf)
    if seq_lens is not None:
        is_over = (seq_lens > bound)[:, None, None]
        out.masked_fill_(is_over[..., None], torch.nan)
        lse.masked_fill_(is_over, torch.nan)
