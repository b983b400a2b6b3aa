"""Mixed batches and loose bounds: the results on the CPU, in the interpreter and on a GPU."""

import copy
import itertools

import numpy as np
import pytest
import torch

import autotune
from autotune.runtime.layer import MIXED_GLUE
from autotune.runtime.vllm_plugin.bounds import Requests
from tests.layer import mixed_cases as cases
from tests.layer.mixed_cases import CONFIG, COUNTS, PLANS, primed
from tests.layer.models import checkpoint, config_of, quantized
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, Server, error, requests_for
from tests.layer.spies import intercept
from tests.promises.cases import Trial
from tests.promises.interpreted import FP16
from tests.tensors import DEVICES, E4M3

CACHES = [{}, {"kv_dtype": E4M3, "page_size": 5}, {"page_size": 1}]


@pytest.fixture
def layer(kernels):
    return kernels.MLALayer.from_state_dict(CONFIG, checkpoint(CONFIG))


@pytest.fixture
def work(kernels, monkeypatch):
    """The lengths that each form has got, less the zeros."""
    seen = {"expanded": [], "absorbed": []}

    def prefill(real, **given):
        seen["expanded"] += [keys for keys in given["cu_seqlens_k"].diff().tolist() if keys]
        real(**given)

    def decode(real, **given):
        seen["absorbed"] += [length for length in given["seq_lens"].tolist() if length]
        real(**given)

    intercept(monkeypatch, kernels, "prefill.prefill", prefill)
    intercept(monkeypatch, kernels, "decode.decode", decode)
    return seen


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("plan", PLANS)
def test_in_a_package(kernels, layer, plan, device):
    trial, layer = Trial(kernels, device, FP16, is_reference=device == "cpu"), layer.to(device)
    for cache in CACHES:
        cases.agrees_with_the_absorbed_form(trial, layer, PLANS[plan], **cache)
    cases.a_broken_bound_voids_the_call(trial, layer, PLANS[plan])
    cases.a_bad_page_voids_its_sequence(trial, layer, PLANS[plan])


@pytest.mark.parametrize(("plan", "cache"), list(zip(PLANS, itertools.cycle(CACHES))))
def test_in_the_interpreter(process, tmp_path, plan, cache):
    process.call(120, cases.run_in_the_interpreter, cases.agrees_with_the_absorbed_form, PLANS[plan], cache, tmp_path)


def test_changing_calls_in_the_interpreter(process, tmp_path):
    case, ops = cases.one_layer_follows_sizes_and_hints_that_change, ("layer_prepare", "merge_states", *MIXED_GLUE)
    process.call(240, cases.run_in_the_interpreter, case, 0, {}, tmp_path, ops)


@pytest.mark.parametrize("case", [cases.a_broken_bound_voids_the_call, cases.a_bad_page_voids_its_sequence])
@pytest.mark.parametrize("plan", ["told", "untold, in chunks", "in groups"])
def test_promises_in_the_interpreter(process, tmp_path, plan, case):
    process.call(240, cases.run_in_the_interpreter, case, PLANS[plan], {}, tmp_path)


@pytest.mark.parametrize(
    ("plan", "expanded", "absorbed"),
    [
        ("told", [24, 9], [61, 72, 31]),
        ("told, in chunks", [11, 9, 12, 1], [61, 72, 31]),
        ("told, with long decodes", [24], [61, 72, 1, 5, 9, 31]),
        ("untold", [24, 9], [61, 72, 31]),
        ("untold, in chunks", [11, 9, 13], [61, 72, 31]),
        ("in groups", [], [61, 16, 20, 24, 72, 1, 5, 9, 31]),
    ],
)
def test_each_sequence_is_attended_once_in_its_own_form(layer, work, plan, expanded, absorbed):
    primed("cpu").step(layer, COUNTS, **PLANS[plan])
    assert work == {"expanded": expanded, "absorbed": absorbed}


def test_the_layer_expands_only_the_chunks_that_are_long(layer, work):
    server = Server(requests_for(CONFIG, [(900, 171, 3)]))
    server.cache.normal_()
    server.done = [899, 0, 0]
    server.step(layer, (1, 171, 3))
    assert work == {"expanded": [171], "absorbed": [900, 3]}


@pytest.mark.parametrize(
    ("counts", "contexts", "expanded"),
    [
        ((3, 40, 9), (1100, 1100, 1100), []),
        ((1, 40, 9), (5, 1100, 1100), []),
        ((3, 200, 40, 1, 20), (1100, 0, 1100, 50, 0), [200]),
        ((3, 200), (100, 0), [103, 200]),
        ((3, 40, 9), (0, 0, 0), [3, 40, 9]),
    ],
    ids=["hits", "hits and a short decode", "hits and a long prompt", "one small hit", "no hit"],
)
def test_hits_in_a_prefix_cache_are_not_expanded_under_vllms_bounds(layer, work, counts, contexts, expanded):
    lengths = np.add(counts, contexts)
    server = Server(requests_for(CONFIG, [lengths.tolist()]))
    server.cache.normal_()
    server.done = list(contexts)
    wanted = copy.deepcopy(server).serve(layer, [counts], form="absorbed")
    bounds = Requests(np.array(counts), lengths, np.array(counts) == 1).with_short_chunks().bounds()

    found = server.serve(layer, [counts], **bounds)

    assert work["expanded"] == expanded and error(found, wanted) < FP16_ERROR


def test_prefills_that_a_call_with_no_bound_has_no_room_for_are_absorbed(layer, work):
    """Ten rows have room for 1280 keys."""
    server = Server(requests_for(CONFIG, [(700, 600, 1)]))
    server.cache.normal_()
    server.done = [698, 593, 0]
    wanted = copy.deepcopy(server).serve(layer, [(2, 7, 1)], form="absorbed")
    work["absorbed"].clear()
    found = server.serve(layer, [(2, 7, 1)], max_seqlen_q=10, decode_seqlen_q=1)
    assert work == {"expanded": [700], "absorbed": [596, 600, 1]} and error(found, wanted) < FP16_ERROR


def test_groups_attend_a_piece_at_a_time(kernels, layer, monkeypatch):
    monkeypatch.setattr(kernels.runtime.ops.decode_groups, "PIECE_BYTES", 3 * 64 * 2200)
    pieces = []
    intercept(monkeypatch, kernels, "decode.decode", lambda real, q, **rest: pieces.append(len(q)) or real(q, **rest))
    cases.agrees_with_the_absorbed_form(Trial(kernels, "cpu", FP16), layer, {})
    assert pieces[1:] == [3, 3, 3, 2]


@pytest.mark.parametrize(
    ("counts", "options", "wanted"),
    [
        ((1, 2), dict(max_seqlen_q=50, decode_seqlen_q=2, max_prefill_total=0), {"expanded": [], "absorbed": [1, 2]}),
        ((1, 20), dict(decode_seqlen_q=0, max_prefill_total=21), {"expanded": [1, 20], "absorbed": []}),
        ((1, 20), dict(max_prefill_total=20), {"expanded": [20], "absorbed": [1]}),
        (
            (19, 20),
            dict(max_prefill_total=39, max_seqlen_q=200, max_seq_len=20),
            {"expanded": [19, 20], "absorbed": []},
        ),
    ],
    ids=["no prefill", "no decode, and told so", "decodes have one token by default", "no decode"],
)
def test_a_batch_may_have_one_kind_alone(layer, work, counts, options, wanted):
    requests = requests_for(CONFIG, [counts])
    found = Server(requests).serve(layer, [counts], after=1, **options)
    assert work == wanted
    assert error(found, Server(requests).serve(layer, [counts], form="absorbed")) < FP16_ERROR


def test_a_prefill_breaks_the_promise_of_none(kernels, layer):
    with pytest.raises(kernels.BrokenPromiseError, match=r"11 new tokens, .* where max_prefill_total is 0"):
        primed("cpu").step(layer, COUNTS, decode_seqlen_q=2, max_prefill_total=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("plan", ["told", "untold"])
def test_an_e4m3_shard_that_starts_inside_a_block(kernels, plan, device):
    config = config_of("glm-4.7-flash", num_attention_heads=10)
    layer = kernels.MLALayer.from_state_dict(config, quantized(checkpoint(config))[0], tp=2, rank=1).to(device)
    server = primed(device)
    wanted = copy.deepcopy(server).serve(layer, [COUNTS], form="absorbed")
    assert error(server.serve(layer, [COUNTS], max_seqlen_q=24, **PLANS[plan]), wanted) < E4M3_ERROR


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_that_is_not_aligned(layer, device):
    layer, server = layer.to(device), primed(device)
    wanted = copy.deepcopy(server).serve(layer, [COUNTS], form="absorbed")
    server.cache = torch.nn.functional.pad(server.cache, (1, 0))[..., 1:]
    assert error(server.serve(layer, [COUNTS], **PLANS["untold"]), wanted) < FP16_ERROR


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"chunk_size": 300}, {"decode_seqlen_q": 2}, {"decode_seqlen_q": 2, "max_prefill_total": 2000},
     {"decode_seqlen_q": 2, "max_prefill_total": 2000, "chunk_size": 300}],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("tuned", [False, True])
def test_a_graph_follows_a_split_that_changes_at_replay(kernels, options, tuned):
    steps = [(400, 1, 1, 0), (1, 200, 2, 200), (1, 1, 1, 1), (0, 0, 0, 0), (2, 1, 300, 40), (180, 0, 1, 220)]
    kernels = autotune.load() if tuned else kernels
    layer = kernels.MLALayer.from_state_dict(CONFIG, checkpoint(CONFIG, device="cuda"))
    server = Server(requests_for(CONFIG, steps, device="cuda"), page_size=64)
    eager = copy.deepcopy(server)
    hidden, cache, table, offsets, lengths = copy.copy(server).arguments((0, 0, 0, 0), after=410)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(hidden, cache, table, offsets, lengths, max_seqlen_q=400, **options)
    for counts in steps:
        arguments, rows = eager.arguments(counts, after=410 - sum(counts)), sum(counts)
        for captured, new in ((hidden, arguments[0]), (offsets, arguments[3]), (lengths, arguments[4])):
            captured.copy_(new)
        graph.replay()
        wanted = layer(*arguments, max_seqlen_q=400, form="absorbed")
        assert not out[rows:].any() and (not rows or error(out[:rows], wanted[:rows]) < FP16_ERROR), counts
    kernels.check_promises()
