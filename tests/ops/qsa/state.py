"""An indexer's state for a test, and its maths again in float64, a token at a time."""

import itertools

import torch

from autotune.measure.gate import Guarded
from tests.tensors import ints


def offsets(device, counts):
    return ints(device, 0, *itertools.accumulate(counts))


def prepared(x, weight, cos, sin):
    x, pairs = x.cpu().double(), len(cos)
    x = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weight.cpu().double()
    turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * torch.complex(cos, sin).cpu()
    return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)


class State:
    """Blocks and ring start as NaN, with gaps and guards of it. `history` has every raw key to come."""

    def __init__(self, device, dtype, batch, blocks, *, width=128, pairs=32, ratio=4, slots=None, own_tables=False):
        torch.manual_seed(0)
        self.device, self.ratio, self.lengths, positions = device, ratio, [0] * batch, (blocks + 2) * ratio
        sizes = blocks, ratio - 1 if slots is None else slots
        self.guarded = [Guarded(torch.empty(batch, size, width, dtype=dtype, device=device), True) for size in sizes]
        self.block_keys, self.ring = (guarded.tensor for guarded in self.guarded)
        self.history = torch.randn(batch, positions, width).to(device, dtype)
        angles = 7 * torch.rand(*[batch] * own_tables, positions, pairs)
        self.options = {
            "norm_weight": (1 + 0.3 * torch.randn(width)).to(device, torch.float32 if own_tables else dtype),
            "cos": angles.cos().to(device),
            "sin": angles.sin().repeat_interleave(2, -2).to(device)[..., ::2, :],
            "ratio": ratio,
        }

    def feed(self, kernels, counts):
        keys = [own[past : past + n] for own, past, n in zip(self.history, self.lengths, counts, strict=True)]
        self.lengths = [past + n for past, n in zip(self.lengths, counts, strict=True)]
        kernels.qsa_compress(torch.cat(keys), self.block_keys, self.ring, *self.packing(counts), **self.options)

    def packing(self, counts):
        return offsets(self.device, counts), ints(self.device, *self.lengths)

    def at(self, x, request, position):
        tables = (self.options[name].expand(len(self.lengths), -1, -1)[request, position] for name in ("cos", "sin"))
        return prepared(x, self.options["norm_weight"], *tables)

    def require_right_blocks(self):
        """Each is within one rounding of the answer."""
        for b, length in enumerate(self.lengths):
            for j in range(length // self.ratio):
                keys = self.history[b, j * self.ratio : (j + 1) * self.ratio]
                right, rounding = self.at(keys.double().mean(0), b, j * self.ratio), torch.finfo(keys.dtype).eps / 2
                torch.testing.assert_close(self.block_keys[b, j].cpu().double(), right, rtol=rounding, atol=1e-5)

    def require_right_row(self, row, q, request, position, budget):
        """Where it differs from the best blocks, the scores must all but tie."""
        finished, ratio = (position + 1) // self.ratio, self.ratio
        keys = self.block_keys[request, :finished].cpu().double()
        scores = (self.at(q, request, position) @ keys.T).relu().sum(0) / q.shape[-1] ** 0.5
        chosen = [token // ratio for token in row[: min(budget, finished * ratio) : ratio]]
        tokens = [
            *(block * ratio + i for block in chosen for i in range(ratio)),
            *range(finished * ratio, position + 1),
        ]
        assert row == tokens + [-1] * (budget + ratio - 1 - len(tokens))
        assert chosen == sorted(set(chosen) & set(range(finished)))
        if left := sorted(set(range(finished)) - set(chosen)):
            assert scores[chosen].min() >= scores[left].max() - 1e-4
