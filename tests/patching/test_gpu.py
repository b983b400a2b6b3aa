"""A patched model on a GPU: eagerly, in its own graph and in the caller's."""

import copy

import pytest
import torch

from tests.layer.test_gpu import kernels  # noqa: F401
from tests.patching.models import (
    ALL_OUTPUTS,
    CACHE,
    FAMILIES,
    assert_generated,
    assert_logits,
    pair_of,
    positions_of,
    prompts,
    stock_model,
    transformers,
)

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=FAMILIES)
def pair(kernels, request):  # noqa: F811
    torch.manual_seed(0)
    return pair_of(kernels, request.param, "cuda", num_attention_heads=16, num_key_value_heads=16)


@pytest.fixture
def replays(monkeypatch):
    counted, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: counted.append(replay(graph)))
    return counted


def test_generate_matches_eagerly_and_in_graphs(pair, replays):
    (ours, stock), (ids, mask) = pair, prompts(125, 1, 70, device="cuda")
    static = {"cache_implementation": "static"}
    for options, total in (({}, 0), (static | {"disable_compile": True}, 0), (static, 6), (static, 12)):
        output = ours.generate(ids, attention_mask=mask, max_new_tokens=8, **options, **ALL_OUTPUTS)
        assert_generated(output, stock, mask)
        assert len(replays) == total  # one token comes from the prefill, and one from the warm-up


@pytest.mark.parametrize("assign", [False, True])
@torch.no_grad()
def test_a_moved_models_graph_follows_new_weights(kernels, replays, assign):  # noqa: F811
    sizes, (ids, mask) = {"num_attention_heads": 16, "num_key_value_heads": 16}, prompts(12, 12, device="cuda")
    (ours, old), new = pair_of(kernels, **sizes), stock_model(**sizes).cuda()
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


def test_a_static_cache_that_grows_gets_a_new_graph(pair, replays):
    (ours, stock), (ids, mask) = pair, prompts(68, 30, device="cuda")
    cache, logits = transformers.StaticCache(ours.config, max_cache_len=64), []
    for start, end in ((0, 60), *((at, at + 1) for at in range(60, 68))):
        with torch.inference_mode() if end < 63 else torch.no_grad():
            logits.append(ours(ids[:, start:end], mask[:, :end], None, cache).logits)
    assert len(replays) == 6
    assert_logits(torch.cat(logits, 1), stock, ids, mask)


@torch.no_grad()
def test_decode_never_waits_and_the_caller_can_capture_it(pair):
    (ours, stock), (ids, mask) = pair, prompts(40, 12, device="cuda")
    positions, experts = positions_of(mask), ours.config._experts_implementation
    ours.set_experts_implementation("batched_mm")
    try:
        cache = ours(ids[:, :33], mask[:, :33], positions[:, :33])[CACHE]
        torch.cuda.set_sync_debug_mode("error")
        logits = [ours(ids[:, 33:34], mask[:, :34], positions[:, 33:34], cache).logits]
        torch.cuda.set_sync_debug_mode("default")
        token = ids[:, :1].clone()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step = ours(token, **{CACHE: cache}).logits
        for at in range(34, 39):
            token.copy_(ids[:, at : at + 1])
            graph.replay()
            logits.append(step.clone())
        logits.append(ours(ids[:, 39:], mask, positions[:, 39:], cache).logits)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        ours.set_experts_implementation(experts)
    assert_logits(torch.cat(logits, 1), stock, ids, mask)
