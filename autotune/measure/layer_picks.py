"""Judges a sparse layer's picks by float32 scores. Its own are rounded, so near ties may go either way."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from .gate import Wrong
from .torch_layer import index_scores

# How far a key may be on the wrong side of the last pick's score, as a share of a typical score's terms.
# One rounding to e4m3 moves a score by about 0.019 of that. The query and a new key are rounded once each, and
# fp8 weights round twice more on the way to the query. Each margin is about seven times their joint error.
MARGIN, FP8_MARGIN = 0.19, 0.27


class Ranking(NamedTuple):
    """A token's view of all the keys of its sequence."""

    slots: Tensor
    scores: Tensor  # -inf for a later key
    margin: float

    def checked(self, picks: Tensor, token: str) -> Tensor:
        """Which keys a row of the selection holds. Raises Wrong."""
        is_seen = self.scores > -torch.inf
        is_picked = torch.isin(self.slots, picks.long()) & is_seen
        wanted, listed, found = min(len(picks), int(is_seen.sum())), int((picks != -1).sum()), int(is_picked.sum())
        if listed != wanted:
            raise Wrong(f"{token} has {listed} picks, not {wanted}")
        if found != wanted:
            raise Wrong(f"{token} has {wanted - found} picks that are repeated, or are no key that it may see")
        lead = self.scores - self.scores.topk(wanted).values[-1]
        too_low, missed = is_picked & (lead < -self.margin), ~is_picked & (lead > self.margin)
        if too_low.any() or missed.any():
            counts = f"{int(too_low.sum())} keys that score too low, and misses {int(missed.sum())} that score higher"
            raise Wrong(f"{token} picks {counts}")
        return is_picked


def rankings(
    queries: Tensor, head_weights: Tensor, keys: Tensor, slots: Tensor, later: Tensor, fp8_weights: bool
) -> list[Ranking]:
    """One for each token. `later` is [T, L], and the first three are those of `index_scores`."""
    scores = index_scores(queries, head_weights, keys).masked_fill_(later, -torch.inf)
    typical = vector_norm(head_weights * vector_norm(queries, dim=-1), dim=-1) * keys.square().mean().sqrt()
    margins = typical * (FP8_MARGIN if fp8_weights else MARGIN)
    return [Ranking(slots, own, margin) for own, margin in zip(scores, margins.tolist(), strict=True)]
