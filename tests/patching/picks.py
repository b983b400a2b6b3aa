"""Makes a stock sparse model attend to the keys that its patched twin picked.

transformers does not round the indexer to e4m3, so a few of its picks differ, and one other key can change an output
by any amount. So the picks are compared first, and then the outputs, with our picks in place of its own.
"""

import contextlib
import functools
import types

import torch

from tests.layer.test_sparse_transformers import LEAST_SHARED

SEQUENCES, POSITIONS = 8, 512
LEAST_OF_ONE_TOKEN = 0.8  # a wrong page of keys may spoil only the few tokens that come after it was moved


class Picks:
    """`positions[layer, sequence, token]` is written on the device, so that a graph's replays are recorded too."""

    def __init__(self, config, device):
        shape = config.num_hidden_layers, SEQUENCES, POSITIONS, config.index_topk
        self.positions = torch.zeros(shape, dtype=torch.int32, device=device)

    def recording(self, kernels):
        """A package whose layers report here."""
        positions = self.positions

        class Recording(kernels.MLALayer):
            @classmethod
            def from_state_dict(cls, *arguments, **options):
                layer = super().from_state_dict(*arguments, **options)
                layer.number = options["layer_idx"]
                return layer

            def forward(self, hidden, kv_cache, table, cu_seqlens, seq_lens, *, selection=None, **options):
                if selection is None:
                    selection = table.new_empty((len(hidden), self.sparse.topk))
                out = super().forward(hidden, kv_cache, table, cu_seqlens, seq_lens, selection=selection, **options)
                rows, ends = torch.arange(len(hidden), device=hidden.device), cu_seqlens[1:].long()
                sequence = torch.searchsorted(ends, rows, right=True)
                token = seq_lens[sequence] - ends[sequence] + rows  # padding gives -1, which nothing reads
                positions[self.number][sequence, token] = selection - table[sequence, :1] * kv_cache.shape[1]
                return out

        return types.SimpleNamespace(MLALayer=Recording)

    def select(self, indices):
        """As the cache's sequences are."""
        self.positions[:, : len(indices)] = self.positions[:, indices]

    @contextlib.contextmanager
    def followed_by(self, stock, mask):
        shares = []
        with contextlib.ExitStack() as hooks:
            for positions, block in zip(self.positions, stock.model.layers, strict=True):
                if indexer := block.self_attn.indexer:
                    replace = functools.partial(_replace, positions, mask, shares)
                    hooks.enter_context(indexer.register_forward_hook(replace))
            yield
        if shares:
            assert torch.cat(shares).mean() > LEAST_SHARED and torch.cat(shares).min() > LEAST_OF_ONE_TOKEN


def _replace(positions, mask, shares, indexer, _, theirs):
    """A sequence's first index_topk tokens have no choice."""
    lists, topk = theirs.clone(), indexer.index_topk
    for sequence, real in enumerate(mask):
        if len(columns := real.nonzero()[:, 0]) > topk:
            ours = columns[positions[sequence, topk : len(columns)]]
            shares.append((theirs[sequence, columns[topk:], :, None] == ours[:, None]).any(2).float().mean(1))
            lists[sequence, columns[topk:]] = ours.to(lists.dtype)
    return lists
