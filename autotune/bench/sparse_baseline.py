"""A sparse layer in plain torch, with 16-bit weights and on the layer's own caches."""

import torch
from torch import Tensor

from ..measure.layer_caches import as_cached, read_index_keys, read_keys, slots_of, write_index_keys
from ..measure.torch_layer import TorchLayer, index_scores
from ..ops.problem import Function, Tensors
from ..runtime.formats import INDEX, MLA
from ..runtime.tensors import DTYPES
from ..workloads.layer import LayerCall

MOST_ELEMENTS = 1 << 28  # of the indexer's products, or of the picked rows, that are held at once


def _parts(count: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, count, step)]


def sparse_baseline(call: LayerCall, weights: Tensors) -> Function:
    """It takes a set of the layer's inputs, and a graph can capture it."""
    model, page_size, sizes = call.deployment.model, call.deployment.page_size, (call.batch, call.q_len)
    steps = TorchLayer(call.deployment, weights, DTYPES[call.deployment.dtype])
    count = min(model.index_topk or 0, call.kv_len)
    per_token = max(call.kv_len * max(model.index_n_heads or 0, INDEX.width), count * MLA.width)
    at_once = max(MOST_ELEMENTS // per_token, 1)

    def run(
        hidden: Tensor, kv_cache: Tensor, index_cache: Tensor, block_table: Tensor, seq_lens: Tensor, selection: Tensor,
        **_: object,
    ) -> Tensor:  # fmt: skip
        x, lists = hidden.unflatten(0, sizes), selection.fill_(-1).unflatten(0, sizes)
        every = torch.arange(call.kv_len, device=x.device)
        positions = seq_lens[:, None] - call.q_len + every[: call.q_len]
        slots, q_a = slots_of(block_table, positions, page_size), steps.q_a(x)
        kv_cache.flatten(0, 1)[slots] = as_cached(steps.keys(x, positions), kv_cache)
        write_index_keys(index_cache, slots, steps.index_keys(x, positions))
        queries, (index_q, head_weights) = steps.queries(q_a, positions), steps.index_queries(x, q_a, positions)
        attended = x.new_empty(*queries.shape[:-1], MLA.latent)
        for sequences in _parts(call.batch, max(at_once // call.q_len, 1)):
            table = block_table[sequences]
            held = slots_of(table, every.expand(len(table), -1), page_size)
            index_keys = read_index_keys(index_cache, held, x.dtype)
            for part in ((sequences, tokens) for tokens in _parts(call.q_len, at_once)):
                own, scores = positions[part][..., None], index_scores(index_q[part], head_weights[part], index_keys)
                picks = scores.masked_fill_(every > own, -torch.inf).topk(count, sorted=False).indices
                picked, unseen = held.gather(1, picks.flatten(1)).view_as(picks), picks > own
                lists[part][..., :count] = picked.masked_fill(unseen, -1)
                attended[part] = steps.attended(queries[part], read_keys(kv_cache, picked, x.dtype), unseen)
        return steps.outputs(attended).flatten(0, 1)

    return run
