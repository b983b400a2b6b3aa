"""The sparse layer on CPU tensors: awkward batches, its two caches, loading, refusals and tracing."""

import copy
import importlib
import json

import pytest
import torch

from autotune.ops import operation
from autotune.workloads.models import deploy
from tests.layer.models import FP8, checkpoint, config_of, quantized
from tests.layer.serving import FP16_ERROR, Server, error, requests_for
from tests.layer.sparse_serving import SparseServer, shared_layer, shared_share, sparse_config, without_indexer
from tests.layer.spies import intercept
from tests.layer.test_calls import NAMES

TOP_K = 6
CONFIG = sparse_config(index_topk=TOP_K)
DENSE = CONFIG | {"model_type": "deepseek_v3", "index_topk": None}
WEIGHTS = checkpoint(CONFIG)
STEPS = [(20, 7), (9, 14), (1, 1)]
REQUESTS = requests_for(CONFIG, STEPS)


@pytest.fixture
def load(kernels):
    return kernels.MLALayer.from_state_dict


@pytest.fixture
def layer(load):
    return load(CONFIG, WEIGHTS)


@pytest.mark.parametrize(
    ("counts", "padding", "options"),
    [
        ((1, 0, 1), 1, {}),
        ((3, 3, 3), 0, {}),
        ((1, 17, 0, 2), 0, {"chunk_size": 7}),
        ((3,), 61, {"max_seqlen_q": 64}),
        ((0,), 1, {"max_seqlen_q": 1}),
    ],
    ids=["idle between decodes", "speculation", "uneven in chunks", "context behind padding", "only padding"],
)
def test_a_token_picks_the_same_keys_in_any_batch(layer, counts, padding, options):
    steps = [(14,) * len(counts), counts]
    requests = requests_for(CONFIG, steps)
    at_once, server = SparseServer(requests), SparseServer(requests, page_size=3)
    whole = at_once.serve(layer, [[*map(len, requests)]])
    parts = zip(server.step(layer, steps[0]), server.step(layer, counts, padding, **options), strict=True)
    assert error(torch.cat([part for pair in parts for part in pair]), whole) < FP16_ERROR
    assert shared_share(server.picks, at_once.picks, TOP_K) == 1


def test_a_token_beyond_its_length_is_padding(layer):
    requests = requests_for(CONFIG, [(9, 9, 9)])
    server, expected = Server(requests), Server([requests[1][8:], requests[2]])
    *tensors, lengths = server.arguments((9, 9, 9))
    out = layer(*tensors, lengths.new_tensor([0, 1, 9]), max_seqlen_q=9, max_seq_len=9, index_cache=server.index_cache)
    assert not out[:17].any() and error(out[17:], expected.serve(layer, [(1, 9)])) < FP16_ERROR
    assert int(server.index_cache[:, 16 * 128 :].view(torch.float32).count_nonzero()) == 10


def test_no_sequences_give_zeros_and_select_nothing(layer):
    hidden, cache, table, offsets, lengths = (server := Server(REQUESTS)).arguments((2, 1))
    selection = table.new_zeros(3, TOP_K)
    options = {"max_seqlen_q": 0, "index_cache": server.index_cache, "selection": selection}
    assert not layer(hidden, cache, table[:0], offsets[:1], lengths[:0], **options).any()
    assert (selection == -1).all()


def test_with_room_for_every_key_it_is_the_dense_layer(load):
    dense = load(DENSE, without_indexer(WEIGHTS))
    steps, sparse = [(130, 1), (1, 1)], load(CONFIG | {"index_topk": 2048}, WEIGHTS)
    requests = requests_for(CONFIG, steps)
    assert error(Server(requests).serve(sparse, steps), Server(requests).serve(dense, steps)) < FP16_ERROR


def test_a_long_prefill_is_scored_and_attended_in_parts_of_bounded_size(kernels, layer, monkeypatch):
    whole, limit, seen = Server(REQUESTS).serve(layer, STEPS), 3 * 4096, {"logits": [], "heads": []}

    def score(real, out, **others):
        seen["logits"].append(out.nbytes)
        real(out=out, **others)

    def attend(real, q, **others):
        seen["heads"].append(2 * q.nbytes)
        real(q=q, **others)

    intercept(monkeypatch, kernels, "indexer.paged_logits", score)
    intercept(monkeypatch, kernels, "sparse.attend", attend)
    monkeypatch.setattr(importlib.import_module(f"{kernels.__name__}.runtime.layer.sparse"), "CHUNK_BYTES", limit)
    server = Server(REQUESTS)
    server.table = server.table.repeat(1, 4)  # it addresses 192 positions, so 16 rows of logits reach the limit
    assert error(server.serve(layer, STEPS), whole) < FP16_ERROR
    assert all(limit / 2 < max(sizes) <= limit for sizes in seen.values())


def test_a_slice_of_an_engines_pool_gets_the_same_bytes_as_a_flat_cache(layer):
    own = Server(REQUESTS)
    engine, pool = copy.deepcopy(own), torch.zeros(len(own.cache), 2, 16, 1, 132, dtype=torch.uint8)
    assert torch.equal(engine.serve(layer, STEPS, index_cache=pool[:, 1]), own.serve(layer, STEPS))
    assert torch.equal(pool[:, 1].flatten(1), own.index_cache) and not pool[:, 0].any()


def test_a_sequence_goes_on_from_pages_that_were_swapped(layer):
    stays = Server(REQUESTS)
    stays.serve(layer, STEPS[:1])
    moved = copy.copy(stays)
    moved.cache, moved.index_cache = stays.cache.flip(0), stays.index_cache.flip(0)
    moved.table = len(stays.cache) - 1 - stays.table
    assert torch.equal(moved.serve(layer, STEPS[1:]), stays.serve(layer, STEPS[1:]))


@pytest.mark.parametrize("names", [["index_cache", "selection"], ["selection"]], ids=["full", "shared"])
def test_one_traced_operator_serves_prefill_and_decode(load, layer, names):
    layer, eager = layer if "index_cache" in names else shared_layer(load, CONFIG, WEIGHTS), Server(REQUESTS)
    traced, caches = copy.deepcopy(eager), [torch.zeros(5, 16 * 132, dtype=torch.uint8) for _ in range(2)]
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for counts, stance in zip(STEPS, ("default", "default", "fail_on_recompile"), strict=True):
        slot = eager.table[0, 0] * 16
        tensors = [{"index_cache": cache, "selection": slot.repeat(sum(counts), TOP_K)} for cache in caches]
        options = [{name: own[name] for name in names} for own in tensors]
        with torch.compiler.set_stance(stance):
            ours = traced.serve(compiled, [counts], **options[0])
        assert torch.equal(ours, eager.serve(layer, [counts], **options[1]))
        assert all(torch.equal(options[0][name], options[1][name]) for name in names)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"kv_cache": torch.zeros(5, 16, 576).byte()}, ValueError, "kv_cache is 576 wide.* 656 wide"),
        ({"kv_cache": torch.zeros(5, 16, 576).bfloat16()}, TypeError, "kv_cache must be torch.float16"),
        ({"kv_scale": 1.0}, ValueError, "kv_scale is for a dense layer"),
        ({"form": "expanded"}, ValueError, "expands only what is short"),
        ({"index_cache": None}, ValueError, r"needs index_cache for its keys. Pass a uint8 \[5, 16, 132\]"),
        ({"index_cache": []}, TypeError, "index_cache must be a torch.Tensor"),
        ({"index_cache": torch.zeros(5, 16 * 132)}, TypeError, "index_cache must be torch.float8_e4m3fn or"),
        ({"index_cache": torch.zeros(5, 16 * 128).byte()}, ValueError, "a page of index_cache must have 132 bytes"),
        ({"index_cache": torch.zeros(4, 16, 132).byte()}, ValueError, "4 pages of 16 keys, but kv_cache has 5 of 16"),
        ({"index_cache": torch.zeros(5, 8, 132).byte()}, ValueError, "5 pages of 8 keys"),
        ({"selection": torch.zeros(5, 7).int()}, ValueError, r"selection must be \[5, 6\]"),
        ({"selection": torch.zeros(6).int().expand(5, 6)}, ValueError, "the rows of selection overlap"),
    ],
)
def test_a_wrong_argument_is_named_before_the_cache_is_written(layer, options, kind, message):
    server = Server(REQUESTS)
    options = {"index_cache": server.index_cache} | options
    with pytest.raises(kind, match=message):
        layer(**dict(zip(NAMES, server.arguments((3, 2)), strict=True), max_seqlen_q=3) | options)
    assert server.cache.isnan().all()


def test_a_layer_with_no_indexer_says_what_it_needs_and_what_it_cannot_use(load):
    shared, dense = shared_layer(load, CONFIG, WEIGHTS), load(DENSE, without_indexer(WEIGHTS))
    selection = torch.zeros(2, TOP_K).int()
    for layer, options, message in [
        (shared, {}, r"needs selection. Pass the int32 \[2, 6\]"),
        (shared, {"selection": selection, "index_cache": selection}, "no use for index_cache"),
        (dense, {"selection": selection}, "this one is dense"),
    ]:
        with pytest.raises(ValueError, match=message):
            Server(REQUESTS).step(layer, (1, 1), **options)


@pytest.mark.parametrize(
    ("changes", "weights", "message"),
    [
        ({"index_head_dim": 64}, WEIGHTS, "config.index_head_dim is 64, .*128"),
        ({"index_n_heads": None}, WEIGHTS, "config.index_n_heads is null"),
        ({"q_lora_rank": None}, WEIGHTS, "config.q_lora_rank is null, .* The indexer"),
        ({"index_topk": None}, without_indexer(WEIGHTS), "config.index_topk is null"),
        ({"model_type": "deepseek_v3"}, WEIGHTS, "config.index_topk is 6, which is not supported"),
        ({"model_type": None}, WEIGHTS, "config.model_type is null. Indexers differ"),
        ({"indexer_rope_interleave": True}, WEIGHTS, "config.indexer_rope_interleave is True, which is not supported"),
        ({"indexer_types": ["full", "window"]}, WEIGHTS, "config.indexer_types is .*, which is not supported"),
        ({"index_topk_pattern": "FS", "num_hidden_layers": 3}, WEIGHTS, "index_topk_pattern is 'FS'. Give a role for"),
        ({"index_topk_freq": 2}, WEIGHTS, "does not say which layer this is. Pass layer_idx"),
        ({"indexer_types": 3}, WEIGHTS, "config.indexer_types is 3. Give a list"),
        ({"indexer_types": ["full"]}, without_indexer(WEIGHTS), r"'indexer.wq_b.weight'\] is missing"),
        ({}, {name: x for name, x in WEIGHTS.items() if "bias" not in name}, r"'indexer.k_norm.bias'\] is missing"),
        ({}, WEIGHTS | {"indexer.gate.weight": torch.ones(1)}, "a sparse attention module of this config has no such"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_by_its_key(load, changes, weights, message):
    with pytest.raises(ValueError, match=message):
        load(CONFIG | changes, weights)


def test_the_config_says_how_the_indexer_pairs_its_channels(load):
    told = [{"model_type": None, "indexer_rope_interleave": flag} for flag in (False, True)]
    configs = [CONFIG | keys for keys in ({}, {"model_type": "glm_moe_dsa"}, *told)]
    assert [load(config, WEIGHTS).sparse.interleaved for config in configs] == [False, True, False, True]


@pytest.mark.parametrize(("fp8", "cast"), [(False, {"index_q", "index_kw"}), (True, {"index_kw"})])
def test_a_cast_changes_only_the_indexers_16_bit_weights(load, fp8, cast):
    layer = load(CONFIG, quantized(WEIGHTS)[0] if fp8 else WEIGHTS).bfloat16()
    assert {name for name, x in layer.named_buffers() if "index" in name and x.dtype == torch.bfloat16} == cast


def test_tuning_a_model_covers_the_indexers_weights(load, tmp_path):
    config = config_of("glm-5", quantization_config=FP8)
    (tmp_path / "config.json").write_text(json.dumps(config))
    layer, deployment = load(config, quantized(checkpoint(config))[0]), deploy(str(tmp_path))
    tuned, kept = operation("fp8_block_gemm").keys_for(deployment), operation("qkv_a_gemm").further_keys(deployment)
    joint = len(layer.index_q) + len(layer.q_b), layer.q_b.shape[1]
    assert {joint, *(x.shape for x in layer.buffers() if x.itemsize == 1)} == {(key["n"], key["k"]) for key in tuned}
    assert layer.index_kw.shape in {(key["n"], key["k"]) for key in kept}
