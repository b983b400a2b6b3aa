"""Awkward batches of decode, for the gate of the layer's fused kernels."""

import itertools
import random

import torch
from torch import Tensor


def uneven_offsets(batch: int, q_len: int, tokens: int, device: str) -> Tensor:
    """cu_seqlens for up to `tokens` rows. From three on, some sequences lack tokens, and some rows a sequence."""
    most = min(batch * q_len, tokens)
    served = [row // q_len for row in random.sample(range(batch * q_len), most - (most > 2) * random.randint(1, 2))]
    first = random.randint(0, tokens - len(served))
    ends = itertools.accumulate(map(served.count, range(batch)), initial=first)
    return torch.tensor(list(ends), dtype=torch.int32, device=device)
