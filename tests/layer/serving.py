"""What an engine keeps: requests, their pages, and how much of each the layer has seen."""

import itertools

import torch

FP16_ERROR = 4 * torch.finfo(torch.float16).eps  # a score follows six roundings, and the softmax magnifies them
E4M3_ERROR = 0.25  # the same for rounded activations, with 3 bits. A neighbour's scale is 2 to 16 times off.
FORMS = {
    "whole": {"form": "expanded"},
    "chunks": {"form": "expanded", "chunk_size": 50},
    "absorbed": {"form": "absorbed"},
}


class Server:
    """Unused slots hold NaN, and unused table entries name no page. Other data lies between the pages."""

    def __init__(self, requests, kv_dtype=None, page_size=16, width=576):
        self.requests, self.done, sample = requests, [0] * len(requests), requests[0]
        counts = [-(-len(request) // page_size) for request in requests]
        pool = sample.new_full((sum(counts) + 1, 2, page_size, width), torch.nan)
        self.cache = pool.to(kv_dtype or sample.dtype)[:, 1]
        self.index_cache = sample.new_zeros((len(pool), page_size * 132), dtype=torch.uint8)
        self.table = torch.full((len(requests), max(counts) + 1), 1 << 30, dtype=torch.int32, device=sample.device)
        for row, pages in zip(self.table, torch.randperm(sum(counts)).split(counts), strict=True):
            row[: len(pages)] = pages

    def arguments(self, counts, before=0, after=0):
        """The next tokens of each request, between rows of NaN that belong to none."""
        parts = [request[done : done + n] for request, done, n in zip(self.requests, self.done, counts, strict=True)]
        self.done = [done + n for done, n in zip(self.done, counts, strict=True)]
        hidden = torch.nn.functional.pad(torch.cat(parts), (0, 0, before, after), value=torch.nan)
        offsets = self.table.new_tensor([*itertools.accumulate(counts, initial=before)])
        return hidden, self.cache, self.table, offsets, self.table.new_tensor(self.done)

    def step(self, layer, counts, before=0, after=0, **options):
        """Gives each request's new outputs. Padding must give zeros."""
        if getattr(layer, "has_indexer", False):
            options.setdefault("index_cache", self.index_cache)
        out = layer(*self.arguments(counts, before, after), **{"max_seqlen_q": max(counts), **options})
        first, *parts, last = out.split([before, *counts, after])
        assert not first.any() and not last.any()
        return parts

    def serve(self, layer, steps, **options):
        """The outputs of all the steps, as one tensor in which each request's tokens are in order."""
        outputs = [self.step(layer, counts, **options) for counts in steps]
        return torch.cat([part for parts in zip(*outputs, strict=True) for part in parts])


# A fresh prefill, more of it beside a decode and an idle request, two speculative tokens, and a decode.
STEPS = [(70, 33, 1), (41, 1, 0), (2, 2, 2), (1, 1, 1)]


def requests_for(config, steps=STEPS, dtype=torch.float16, device="cpu"):
    return [
        torch.randn(sum(counts), config["hidden_size"], device=device).to(dtype) for counts in zip(*steps, strict=True)
    ]


def error(ours, theirs):
    """That of the worst token, as a share of its own size."""
    theirs = theirs.float().to(ours.device)
    return float(((ours.float() - theirs).norm(dim=1) / theirs.norm(dim=1)).max())
