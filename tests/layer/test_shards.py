"""What an engine asks of a layer besides calls: its own weights in place, its own cache format, and sizes up front."""

import pytest
import torch
from torch.nn.functional import layer_norm

from autotune.runtime.reference.codes import E4M3, indexer_parts
from tests.layer.models import FP8, checkpoint, config_of, quantized
from tests.layer.serving import STEPS, Server, requests_for
from tests.layer.sparse_serving import TOP_K, SparseServer, shared_layer, shared_share, sparse_config

FUSED = [("q_a_proj", "kv_a_proj_with_mqa"), ("indexer.wk", "indexer.weights_proj")]
SPLIT_ALONG = {"q_proj": 0, "q_b_proj": 0, "kv_b_proj": 0, "o_proj": 1}
MODELS = {
    "dense": config_of("deepseek-v3"),
    "q_proj": config_of("deepseek-v2-lite"),
    "sparse": sparse_config(num_attention_heads=4),
}


def stored(config, is_fp8):
    weights = checkpoint(config)
    names = [name for name, one in weights.items() if one.dim() == 2 and name.rpartition(".")[0] not in FUSED[1]]
    return quantized(weights, names)[0] if is_fp8 else weights


def shard_of(weights, rank):
    """One of two, with the matrices fused as engines have them."""
    shard = {
        name: one.chunk(2, SPLIT_ALONG[key])[rank].contiguous() if (key := name.split(".")[0]) in SPLIT_ALONG else one
        for name, one in weights.items()
    }
    for names in ([f"{module}.{part}" for module in pair] for pair in FUSED for part in ("weight", "weight_scale_inv")):
        if names[0] in shard:
            parts = [shard[name] for name in names]
            shard |= zip(names, torch.cat(parts).split([*map(len, parts)]), strict=True)
    return shard


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_a_shard_gives_its_ranks_layer_with_no_copy_of_a_matrix(kernels, model, is_fp8):
    config, weights = MODELS[model], stored(MODELS[model], is_fp8)
    shard = shard_of(weights, 1)
    ours = kernels.MLALayer.from_shard(config, shard, tp=2).state_dict()
    whole = kernels.MLALayer.from_state_dict(config, weights, tp=2, rank=1).state_dict()
    assert ours.keys() == whole.keys() and all(torch.equal(ours[name], whole[name]) for name in ours)
    places = {one.data_ptr() for one in shard.values()}
    copies = {name for name, one in ours.items() if one.data_ptr() not in places}
    assert copies <= {"q_norm", "kv_norm", "index_norm", "frequencies", "absorb"}


def test_whole_tensors_are_copied_even_if_they_lie_together(kernels):
    weights = shard_of(checkpoint(MODELS["dense"]), 0)
    layer = kernels.MLALayer.from_state_dict(MODELS["dense"] | {"num_attention_heads": 2}, weights)
    assert not {one.data_ptr() for one in weights.values()} & {one.data_ptr() for one in layer.buffers()}


@pytest.mark.parametrize("layout", ["apart", "swapped", "strided"])
def test_a_shard_that_is_not_fused_in_order_is_stacked_by_a_copy(kernels, layout):
    config, weights = MODELS["dense"], checkpoint(MODELS["dense"])
    top, bottom = names = [f"{module}.weight" for module in FUSED[0]]
    expected = torch.cat([weights[name] for name in names])
    if layout == "swapped":
        weights[bottom], weights[top] = torch.cat([weights[bottom], weights[top]]).split([576, 128])
    elif layout == "strided":
        weights[top], weights[bottom] = expected.T.contiguous().T.split([128, 576])
    assert torch.equal(kernels.MLALayer.from_shard(config, weights).qkv_a, expected)


def test_whole_tensors_are_not_taken_for_a_shard(kernels):
    with pytest.raises(ValueError, match=r"q_b_proj.*must be \[384, 128\].*one rank's share, for this tp"):
        kernels.MLALayer.from_shard(MODELS["dense"], checkpoint(MODELS["dense"]), tp=2)


def test_without_the_hadamard_transform_keys_are_cached_plain_and_the_picks_stay(kernels):
    config, steps = MODELS["sparse"], [(70,)]
    weights, requests = checkpoint(config), requests_for(config, steps)
    mixed, plain = SparseServer(requests), SparseServer(requests)
    mixed.serve(kernels.MLALayer.from_state_dict(config, weights), steps)
    plain.serve(kernels.MLALayer.from_state_dict(config, weights, hadamard=False), steps)
    assert shared_share(plain.picks, mixed.picks, TOP_K) > 0.97
    key = requests[0][0].float() @ weights["indexer.wk.weight"].float().T  # RoPE leaves position 0 as it is
    key = layer_norm(key, [128], *(weights[f"indexer.k_norm.{part}"].float() for part in ("weight", "bias")))
    codes, scale = (part[plain.table[0, 0], 0] for part in indexer_parts(plain.index_cache))
    torch.testing.assert_close(codes.view(E4M3).float() * scale.view(torch.float32), key, rtol=1 / 16, atol=2e-3)


def test_a_layer_that_reuses_a_selection_acts_as_a_shared_one(kernels):
    config, weights, load = MODELS["sparse"], checkpoint(MODELS["sparse"]), kernels.MLALayer.from_state_dict
    hidden, *others = Server(requests_for(config, STEPS[:1])).arguments(STEPS[0])
    selection = torch.full((len(hidden), TOP_K), -1, dtype=torch.int32)
    selection[:, 0] = 16 * others[1][0, 0]  # each token sees the very first one alone
    given = dict(max_seqlen_q=70, selection=selection.clone())
    ours = load(config, weights)(hidden, *others, **given, reuse_selection=True)
    assert torch.equal(given["selection"], selection)
    assert torch.equal(ours, shared_layer(load, config, weights)(hidden, *others, **given))


def test_a_config_is_checked_with_no_weights(kernels):
    check, config = kernels.MLALayer.check_config, MODELS["dense"]
    four_bits = {"quant_method": "awq", "bits": 4}
    check(config | {"quantization_config": FP8})
    check(config | {"quantization_config": four_bits | {"modules_to_not_convert": ["self_attn"]}})
    for change, key in [
        ({"quantization_config": four_bits}, "quant_method"),
        ({"sliding_window": 9}, "sliding_window"),
    ]:
        with pytest.raises(ValueError, match=f"{key} is .* not supported"):
            check(config | change)
