"""Awkward batches of decode, for the gate of the layer's fused kernels."""

import itertools
import random

import torch
from torch import Tensor


def one_or_none(batch: int, tokens: int, device: str) -> Tensor:
    """cu_seqlens for up to `tokens` rows. From three on, some sequences have no token, and some rows no sequence."""
    most = min(batch, tokens)
    served = random.sample(range(batch), most - (most > 2) * random.randint(1, 2))
    first = random.randint(0, tokens - len(served))
    ends = itertools.accumulate((sequence in served for sequence in range(batch)), initial=first)
    return torch.tensor(list(ends), dtype=torch.int32, device=device)
