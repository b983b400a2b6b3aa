"""Seeded odd sizes, views in the middle of junk, and attention written out plainly to compare with."""

import math
import random

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
JUNK_PAGE = 2**30


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.dtype = self.choice([torch.bfloat16, torch.bfloat16, torch.float16])
        self.is_aligned = self.random() < 0.85

    def length(self, most):
        """Often none, or beside the end of a tile."""
        return min(self.choice([0, 1, 63, 64, 65, 129, *(self.randint(0, most) for _ in range(4))]), most)

    def normal(self, *sizes):
        return torch.randn(*sizes, device=DEVICE).to(self.dtype)

    def ints(self, values):
        return torch.as_tensor(values, device=DEVICE).int()

    def view(self, tensor, step=16):
        """The same values with gaps in every dimension, where each byte is 0xFF: NaN as a float, and -1 as an index."""
        unit = max(step // tensor.itemsize, 1)
        gaps = [*(self.choice([0, 0, 1]) for _ in tensor.shape[:-1]), self.choice([0, unit])]
        sizes = [size + gap for size, gap in zip(tensor.shape, gaps, strict=True)]
        shift = 0 if self.is_aligned or step > 16 else 1
        memory = torch.full(((math.prod(sizes) + shift) * tensor.itemsize,), 255, dtype=torch.uint8, device=DEVICE)
        whole = memory.view(tensor.dtype)[shift:].view(sizes)
        return whole[tuple(slice(gap, None) for gap in gaps)].copy_(tensor)

    def spoil(self, q, sees_nothing):
        """Puts junk into the queries of the rows that see no key."""
        q[sees_nothing] = self.choice([math.nan, math.nan, math.inf, -math.inf, torch.finfo(q.dtype).max])


def attend(q, keys, values, counts):
    """q [T, H, D], times the scale, over keys and values [L, H or 1, D]. Token t has key j counts[t, j] times.

    Gives the output, the LSE, and the same output for the values' magnitudes, which roundings are relative to.
    """
    keys, values = (rows.float().expand(-1, q.shape[1], -1) for rows in (keys, values))
    scores = torch.einsum("thd,jhd->thj", q.float(), keys) + counts.float().log()[:, None]
    lse = scores.logsumexp(2)
    weights = (scores - lse[..., None]).exp().nan_to_num(0)
    return torch.einsum("thj,jhd->thd", weights, values), lse, torch.einsum("thj,jhd->thd", weights, values.abs())


def causal_counts(tokens, length, causal=True):
    later = torch.arange(tokens - 1, -1, -1, device=DEVICE) * causal
    return torch.arange(length, device=DEVICE) < length - later[:, None]


def listed_counts(indices, length):
    return (indices[..., None] == torch.arange(length, device=DEVICE)).sum(1)


def assert_attends(out, lse, wanted):
    """Weights, the parts of a split and the result are each rounded once. A row with no key has no slack at all."""
    (value, log, magnitude), eps = wanted, torch.finfo(out.dtype).eps
    assert ((out.float() - value).abs() <= 2 * eps * magnitude).all()
    torch.testing.assert_close(lse, log, rtol=0, atol=2**-9)
