"""Small sparse models, and an engine that records or dictates what each token selects."""

import torch

from tests.layer.models import config_of
from tests.layer.serving import Server

TOP_K = 24


def sparse_config(name="deepseek-v3.2", **changes):
    return config_of(name, **{"num_attention_heads": 2, "index_n_heads": 8, "index_topk": TOP_K, **changes})


def without_indexer(weights):
    return {name: weight for name, weight in weights.items() if not name.startswith("indexer.")}


def shared_layer(load, config, weights):
    """The same model's next layer, which has no indexer."""
    return load(config | {"index_topk_pattern": "FS"}, without_indexer(weights), layer_idx=1)


class SparseServer(Server):
    """`picks` has a mask [length, length] for each request, of the positions that its tokens attended to."""

    def __init__(self, requests, scaled=False, page_size=16):
        super().__init__(requests, *((torch.float8_e4m3fn, page_size, 656) if scaled else (None, page_size)))
        self.picks = [torch.zeros(len(request), len(request), dtype=torch.bool) for request in requests]
        self.selections = []

    def step(self, layer, counts, before=0, after=0, **options):
        selection = options.pop("selection", None)
        if selection is None:
            selection = self.table.new_full((before + sum(counts) + after, layer.sparse.topk + 1), 5)[:, 1:]
        parts = super().step(layer, counts, before, after, selection=selection, **options)
        self.selections.append(selection)
        first, *lists, last = selection.cpu().split([before, *counts, after])
        assert (first == -1).all() and (last == -1).all()
        for picks, pages, done, slots in zip(self.picks, self.table.cpu().long(), self.done, lists, strict=True):
            position, size = torch.arange(len(picks)), self.cache.shape[1]
            own = pages[position // size] * size + position % size
            picks[done - len(slots) : done] = (slots[:, :, None] == own).any(1)
            assert int(picks[done - len(slots) : done].sum()) == int((slots >= 0).sum())
        return parts


def shared_share(ours, theirs, topk):
    """Of the picks of tokens that had a choice, the share that both made. Each must pick as many, and none ahead."""
    for own, other in zip(ours, theirs, strict=True):
        assert torch.equal(own.sum(1), other.sum(1)) and not own.triu(1).any()
    both = sum(int((own & other)[topk:].sum()) for own, other in zip(ours, theirs, strict=True))
    return both / sum(int(own[topk:].sum()) for own in ours)
