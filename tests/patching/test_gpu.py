"""A patched model on a GPU: eagerly, in its own graph and in the caller's."""

import copy

import pytest
import torch

import autotune
from tests.layer.serving import FP16_ERROR, error
from tests.layer.test_gpu import kernels  # noqa: F401
from tests.patching.models import (
    ALL_OUTPUTS,
    CACHE,
    FAMILIES,
    SPARSE_FAMILIES,
    assert_beams,
    assert_generated,
    assert_logits,
    pair_of,
    positions_of,
    prompts,
    stock_model,
    transformers,
)

pytestmark = pytest.mark.gpu

HEADS = {"num_attention_heads": 16, "num_key_value_heads": 16}
INDEXER = {"index_n_heads": 32, "index_topk": 128}


@pytest.fixture(scope="module", params=FAMILIES)
def pair(kernels, request):  # noqa: F811
    torch.manual_seed(0)
    return pair_of(kernels, request.param, "cuda", **HEADS)


@pytest.fixture(scope="module", params=SPARSE_FAMILIES)
def sparse_pair(kernels, request):  # noqa: F811
    torch.manual_seed(0)
    return pair_of(kernels, request.param, "cuda", **HEADS, **INDEXER)


@pytest.fixture
def replays(monkeypatch):
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: counted.append(replay(graph)))
    return counted


def assert_generates_eagerly_and_in_graphs(ours, stock, replays, *lengths):
    ids, mask = prompts(*lengths, device="cuda")
    static = {"cache_implementation": "static"}
    for options, total in (({}, 0), (static | {"disable_compile": True}, 0), (static, 6), (static, 12)):
        output = ours.generate(ids, attention_mask=mask, max_new_tokens=8, **options, **ALL_OUTPUTS)
        assert_generated(output, stock, mask)
        assert len(replays) == total  # one token comes from the prefill, and one from the warm-up


def test_generate_matches_eagerly_and_in_graphs(pair, replays):
    assert_generates_eagerly_and_in_graphs(*pair, replays, 125, 1, 70)


@pytest.mark.parametrize("lengths", [(253, 1, 125), (128, 70)], ids=["listed prefill", "expanded prefill"])
def test_sparse_generate_matches_eagerly_and_in_graphs(sparse_pair, replays, lengths):
    assert_generates_eagerly_and_in_graphs(*sparse_pair, replays, *lengths)


def test_a_sparse_graph_needs_no_selection_but_for_shared_layers(kernels, sparse_pair, replays):  # noqa: F811
    """The pair's layers all get one, so that their picks are recorded."""
    (ours, stock), (ids, mask) = sparse_pair, prompts(253, 125, device="cuda")
    options = {"attention_mask": mask, "max_new_tokens": 8, "cache_implementation": "static", **ALL_OUTPUTS}
    unrecorded = autotune.patch_transformers(copy.deepcopy(stock).half(), kernels)
    without, recorded = (torch.cat(model.generate(ids, **options).logits) for model in (unrecorded, ours))
    assert len(replays) == 12 and error(without, recorded) < FP16_ERROR


def test_a_sparse_graph_follows_beams(sparse_pair, replays):
    cache = transformers.StaticCache(sparse_pair[0].config, max_cache_len=320)
    assert_beams(*sparse_pair, *prompts(254, 150, device="cuda"), cache)
    assert len(replays) == 4


@torch.no_grad()
def test_a_sparse_graph_follows_new_weights(kernels, replays):  # noqa: F811
    (ours, stock), (ids, mask) = pair_of(kernels, "glm-5", "cuda", **HEADS, **INDEXER), prompts(204, device="cuda")
    for block in ours.model.layers:
        if hasattr(block.self_attn, "indexer"):
            block.self_attn.indexer.weights_proj.float()  # as from_pretrained leaves it in an fp16 model
    autotune.patch_transformers(ours)
    cache = transformers.StaticCache(ours.config, max_cache_len=256)
    for _ in range(2):
        steps = [ours(part, **{CACHE: cache}).logits for part in ids.split([200, 1, 1, 1, 1], 1)]
        assert_logits(torch.cat(steps, 1), stock, ids, mask)
        cache.reset()
        state = stock_model("glm-5", **HEADS, **INDEXER).state_dict()
        ours.load_state_dict(state), stock.load_state_dict(state)
    assert len(replays) == 7


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_a_moved_models_graph_follows_new_weights(kernels, replays, assign):  # noqa: F811
    ids, mask = prompts(12, 12, device="cuda")
    (ours, old), new = pair_of(kernels, **HEADS), stock_model(**HEADS).cuda()
    cache = transformers.StaticCache(ours.cuda().config, max_cache_len=64)
    for stock in (old.cuda(), new):
        ours.load_state_dict(copy.deepcopy(stock).half().state_dict(), assign=assign and stock is new)
        steps = [ours(part, **{CACHE: cache}).logits for part in ids.split([8, 1, 1, 1, 1], 1)]
        assert_logits(torch.cat(steps, 1), stock, ids, mask)
        cache.reset()
    assert len(replays) == (6 if assign else 7)  # other memory needs another warm-up


def test_a_graph_follows_beams(pair, replays):
    ids, mask = prompts(20, 3, device="cuda")
    options = {"attention_mask": mask, "max_new_tokens": 6, "num_beams": 3}
    graphed, eager = (pair[0].generate(ids, cache_implementation=one, **options) for one in ("static", None))
    assert replays and torch.equal(graphed, eager)


def assert_grows_into_a_new_graph(ours, stock, replays, room, ids, mask):
    cache, logits = transformers.StaticCache(ours.config, max_cache_len=room), []
    for start, end in ((0, room - 4), *((at, at + 1) for at in range(room - 4, room + 4))):
        with torch.inference_mode() if end < room - 1 else torch.no_grad():
            logits.append(ours(ids[:, start:end], mask[:, :end], None, cache).logits)
    assert len(replays) == 6
    assert_logits(torch.cat(logits, 1), stock, ids, mask)


def test_a_static_cache_that_grows_gets_a_new_graph(pair, replays):
    assert_grows_into_a_new_graph(*pair, replays, 64, *prompts(68, 30, device="cuda"))


def test_a_sparse_static_cache_that_grows_gets_a_new_graph(sparse_pair, replays):
    """The second sequence starts with two decode steps of padding."""
    assert_grows_into_a_new_graph(*sparse_pair, replays, 256, *prompts(260, 6, device="cuda"))


@torch.no_grad()
def assert_decodes_without_waits_and_in_the_callers_graph(ours, stock, ids, mask):
    positions, experts = positions_of(mask), ours.config._experts_implementation
    ours.set_experts_implementation("batched_mm")
    try:
        cache = ours(ids[:, :-7], mask[:, :-7], positions[:, :-7])[CACHE]
        torch.cuda.set_sync_debug_mode("error")
        logits = [ours(ids[:, -7:-6], mask[:, :-6], positions[:, -7:-6], cache).logits]
        torch.cuda.set_sync_debug_mode("default")
        token = ids[:, :1].clone()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step = ours(token, **{CACHE: cache}).logits
        for at in range(-6, -1):
            token.copy_(ids[:, at : at + 1])
            graph.replay()
            logits.append(step.clone())
        logits.append(ours(ids[:, -1:], mask, positions[:, -1:], cache).logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        ours.set_experts_implementation(experts)
    assert_logits(torch.cat(logits, 1), stock, ids, mask)


def test_decode_never_waits_and_the_caller_can_capture_it(pair):
    assert_decodes_without_waits_and_in_the_callers_graph(*pair, *prompts(40, 12, device="cuda"))


def test_sparse_decode_never_waits_and_the_caller_can_capture_it(sparse_pair):
    assert_decodes_without_waits_and_in_the_callers_graph(*sparse_pair, *prompts(200, 132, device="cuda"))
