"""Attention over gathered keys, in float32 PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.layout import LATENT

MAX_SCORES = 1 << 26  # in one piece


class Piece(NamedTuple):
    """Some query tokens of some sequences. Its rows are (token, head), and its keys are padded with zeros."""

    place: tuple[Tensor | slice, slice]  # of [batch, q_len]
    queries: Tensor  # [sequences, rows, 576], times the softmax scale
    keys: Tensor  # [sequences, keys, 576], times the cache's scale
    weights: Tensor  # [sequences, rows, keys]
    out: Tensor  # [sequences, rows, 512]
    lse: Tensor  # [sequences, rows]

    def put(self, target: Tensor, rows: Tensor) -> None:
        """Stores a result for each row of this piece in `target`, which is [batch, q_len, heads, ...]."""
        target[self.place] = rows.unflatten(1, (-1, target.shape[2])).to(target.dtype)


def attended(place: tuple[Tensor | slice, slice], queries: Tensor, keys: Tensor, hidden: Tensor) -> Piece:
    """`hidden` says which keys each row does not see."""
    scores = (queries @ keys.mT).masked_fill_(hidden, -torch.inf)
    top = scores.amax(-1, keepdim=True).masked_fill_(hidden.all(-1, keepdim=True), 0)
    weights = scores.sub_(top).exp_()
    total = weights.sum(-1, keepdim=True)
    weights /= total.clamp(min=1)  # the top key alone gives 1, and a row with no key gives 0
    return Piece(place, queries, keys, weights, weights @ keys[..., :LATENT], (top + total.log())[..., 0])
