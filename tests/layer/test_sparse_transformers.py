"""The sparse layer on CPU tensors against transformers, which sees each request whole, in float32.

transformers does not round the indexer to e4m3, so a few of its picks differ, and one other key can change an output
by any amount. So the picks are compared first, and then the outputs, with our picks in place of its own.
"""

import pytest
import torch

from tests.layer.models import FP8, checkpoint, quantized
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, STEPS, error, requests_for
from tests.layer.sparse_serving import TOP_K, SparseServer, shared_share, sparse_config, without_indexer
from tests.layer.test_transformers import modules

LEAST_SHARED = 0.97  # e4m3 changes 2% of a selection
SHARING = {"indexer_types": ["shared"], "num_hidden_layers": 1}


@torch.no_grad()
def oracle(config, weights, requests, picks, layer_idx=0):
    """Its outputs when it attends to `picks`, and the picks of its own indexer."""
    module, rotary = modules(config, layer_idx)
    module.load_state_dict(weights)
    outputs, own = [], []
    for request, mask in zip(requests, picks, strict=True):
        hidden, length = request.float()[None], len(request)
        lists = torch.where(mask, torch.arange(length), mask.int().argmax(1, keepdim=True))[None]

        def replace(_module, _arguments, chosen, mask=mask, lists=lists):
            own.append(torch.zeros_like(mask).scatter(1, chosen[0].long(), True).tril())
            return lists

        hook = module.indexer and module.indexer.register_forward_hook(replace)
        causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
        angles, given = rotary(hidden, torch.arange(length)[None]), {} if hook else {"prev_topk_indices": lists}
        outputs.append(module(hidden_states=hidden, position_embeddings=angles, attention_mask=causal, **given)[0][0])
        if hook:
            hook.remove()
    return torch.cat(outputs), own


@pytest.mark.parametrize("name", ["deepseek-v3.2", "glm-5"])
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float16, FP16_ERROR), (torch.bfloat16, 8 * FP16_ERROR)])
def test_the_ranks_pick_alike_and_add_up_among_padded_rows(kernels, name, dtype, limit):
    config = sparse_config(name)
    weights, requests = checkpoint(config, dtype), requests_for(config, dtype=dtype)
    ranks = [kernels.MLALayer.from_state_dict(config, weights, tp=2, rank=rank) for rank in range(2)]
    servers = [SparseServer(requests) for _ in ranks]
    terms = [one.serve(layer, STEPS, before=1, after=2).float() for one, layer in zip(servers, ranks, strict=True)]
    theirs, picks = oracle(config, weights, requests, servers[0].picks)
    assert shared_share(servers[0].picks, servers[1].picks, TOP_K) == 1
    assert shared_share(servers[0].picks, picks, TOP_K) > LEAST_SHARED
    assert error(sum(terms), theirs) < limit

    module, _ = modules(config)
    loaded = kernels.MLALayer.from_state_dict(module.config.to_dict(), module.state_dict(), tp=2, eps=1e-6)
    assert (loaded.shape, loaded.sparse) == (ranks[0].shape, ranks[0].sparse)


@pytest.mark.parametrize(("name", "scale_fmt"), [("deepseek-v3.2", "ue8m0"), ("glm-5", None)])
def test_fp8_weights_and_the_656_byte_cache_match(kernels, name, scale_fmt):
    config = sparse_config(name)
    weights, requests = checkpoint(config), requests_for(config)
    stored, real = quantized(weights, [key for key, x in weights.items() if x.dim() == 2 and "weights_proj" not in key])
    layer = kernels.MLALayer.from_state_dict(config | {"quantization_config": FP8 | {"scale_fmt": scale_fmt}}, stored)
    ours = (server := SparseServer(requests, scaled=True)).serve(layer, STEPS, after=1)
    theirs, picks = oracle(config, real, requests, server.picks)
    assert shared_share(server.picks, picks, TOP_K) > 1 - 2 * (1 - LEAST_SHARED)  # its inputs were rounded twice more
    assert error(ours, theirs) < E4M3_ERROR
    scales = server.index_cache[:, 16 * 128 :].view(torch.float32)
    assert bool((scales[scales > 0].frexp().mantissa == 0.5).all()) == (scale_fmt == "ue8m0")


def test_a_shared_layer_attends_to_the_last_selection(kernels):
    config = sparse_config("glm-5")
    weights, requests = without_indexer(checkpoint(config)), requests_for(config)
    full = kernels.MLALayer.from_state_dict(config, checkpoint(config))
    shared = kernels.MLALayer.from_state_dict(config | SHARING, weights, layer_idx=0)
    first, second = SparseServer(requests), SparseServer(requests)
    second.table = first.table
    first.serve(full, STEPS, after=2)
    steps = [
        second.step(shared, counts, after=2, selection=selection.clone())
        for counts, selection in zip(STEPS, first.selections, strict=True)
    ]
    ours = torch.cat([part for parts in zip(*steps, strict=True) for part in parts])
    assert full.has_indexer and not shared.has_indexer
    assert error(ours, oracle(config | SHARING, weights, requests, first.picks)[0]) < FP16_ERROR
