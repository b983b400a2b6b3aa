"""A sparse layer expands the prefills that pick all their keys. The results must be those of the lists."""

import copy

import pytest
import torch

from autotune.runtime.layer import MIXED_GLUE
from tests.interpreter import Interpreted
from tests.layer.models import FP8, checkpoint, quantized
from tests.layer.serving import E4M3_ERROR, FP16_ERROR, error, requests_for
from tests.layer.sparse_serving import SparseServer, shared_layer, sparse_config
from tests.layer.spies import intercept
from tests.promises.cases import Trial, same_bytes
from tests.promises.interpreted import FP16
from tests.tensors import DEVICES

TOP_K = 256
CONFIG = sparse_config(index_topk=TOP_K)
# Decodes that must choose their keys lie around two prefills, one of which just fits. One request is idle.
CONTEXTS, COUNTS = (300, TOP_K - 130, 270, 9, 0, 5), (1, 130, 2, 0, 40, 1)
TOLD = dict(decode_seqlen_q=2, max_prefill_total=TOP_K + 40, max_prefill_len=TOP_K)


def primed(layer, config=CONFIG, scaled=False, device="cpu", contexts=CONTEXTS, counts=COUNTS):
    server = SparseServer(requests_for(config, [contexts, counts], device=device), scaled, 64)
    if any(contexts):
        server.step(layer, contexts, form="absorbed")
    return server


def agrees_with_the_lists(layer, server, limit=FP16_ERROR, follower=None):
    """`follower` has no indexer. It reads the same caches, as it has the same weights."""
    listed, other = copy.deepcopy(server), copy.deepcopy(server)
    wanted = listed.serve(layer, [COUNTS], before=2, after=1, form="absorbed")
    assert error(server.serve(layer, [COUNTS], before=2, after=1, **TOLD), wanted) < limit
    assert torch.equal(server.selections[-1], listed.selections[-1])
    assert same_bytes(server.cache, listed.cache) and same_bytes(server.index_cache, listed.index_cache)
    if follower:
        aligned = server.selections[-1].contiguous()
        assert error(other.serve(follower, [COUNTS], before=2, after=1, **TOLD, selection=aligned), wanted) < limit


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "fp8"), [("deepseek-v3.2", False), ("glm-5", False), ("deepseek-v3.2", True)])
def test_the_results_are_those_of_the_lists(kernels, name, fp8, device):
    config = sparse_config(name, index_topk=TOP_K, index_n_heads=32, quantization_config=FP8 if fp8 else None)
    weights, load = checkpoint(config), kernels.MLALayer.from_state_dict
    weights = quantized(weights)[0] if fp8 else weights
    layer, follower = load(config, weights).to(device), shared_layer(load, config, weights).to(device)
    agrees_with_the_lists(layer, primed(layer, config, fp8, device), E4M3_ERROR if fp8 else FP16_ERROR, follower)


@pytest.mark.parametrize(
    ("contexts", "counts", "options", "expanded", "listed"),
    [
        (CONTEXTS, COUNTS, TOLD, [TOP_K, 40], 12),
        ((300, 0), (1, 130), dict(max_prefill_total=130), [130], 2),
        ((300, 0), (1, 130), dict(max_prefill_len=130), [130], 2),
        ((7, 0), (1, 130), dict(max_seq_len=130), [8, 130], 0),
        ((0,), (130,), {}, [130], 0),  # by the table's width
        ((300, 0), (1, 130), {}, [], 131),
        ((127,), (130,), dict(max_seq_len=TOP_K + 1), [], 130),
        ((0,), (127,), {}, [], 127),
        ((0,), (130,), dict(chunk_size=129), [], 130),
        ((0,), (130,), dict(form="absorbed"), [], 130),
        ((0, 0), (9, 130), dict(decode_seqlen_q=9, max_prefill_total=130), [], 139),
    ],
)
def test_the_bounds_decide_the_form(kernels, monkeypatch, contexts, counts, options, expanded, listed):
    layer = kernels.MLALayer.from_state_dict(CONFIG, checkpoint(CONFIG))
    server, keys, rows = primed(layer, contexts=contexts, counts=counts), [], []
    server.table = server.table[:, :-1]
    wanted = copy.deepcopy(server).serve(layer, [counts], form="absorbed")

    def prefill(real, **given):
        keys.extend(filter(None, given["cu_seqlens_k"].diff().tolist()))
        real(**given)

    def attend(real, **given):
        rows.append(len(given["indices"]))
        real(**given)

    intercept(monkeypatch, kernels, "prefill.prefill", prefill)
    intercept(monkeypatch, kernels, "sparse.attend", attend)
    assert error(server.serve(layer, [counts], **options), wanted) < FP16_ERROR
    assert (keys, sum(rows)) == (expanded, listed)


def test_a_selection_of_the_callers_own_is_followed(kernels):
    """Each token attends to the first alone, and so all get the same."""
    layer = shared_layer(kernels.MLALayer.from_state_dict, CONFIG, checkpoint(CONFIG))
    server = primed(layer, contexts=(0,), counts=(130,))
    selection = torch.full((130, TOP_K), -1, dtype=torch.int32)
    selection[:, 0] = 64 * server.table[0, 0]
    out = server.serve(layer, [(130,)], max_seq_len=130, selection=selection)
    assert error(out, out[:1]) < FP16_ERROR


def a_longer_prefill_voids_the_call(trial, layer, server):
    """It would get keys that it has not picked."""
    arguments, before = server.arguments(COUNTS, after=3), server.cache.clone()
    good = dict(TOLD, max_seqlen_q=130, index_cache=server.index_cache)
    for message, change in {
        f"a length of {TOP_K}, .* max_prefill_len": dict(max_prefill_len=TOP_K - 1),
        f"add up to {TOP_K + 40}": dict(max_prefill_len=None, max_prefill_total=TOP_K),
    }.items():
        with trial.breaking(message):
            assert layer(*arguments, **good | change).isnan().all()
        assert same_bytes(server.cache, before)


@pytest.mark.parametrize("device", DEVICES)
def test_a_broken_bound_voids_the_call(kernels, device):
    layer = kernels.MLALayer.from_state_dict(CONFIG, checkpoint(CONFIG)).to(device)
    trial = Trial(kernels, device, FP16, is_reference=device == "cpu")
    a_longer_prefill_voids_the_call(trial, layer, primed(layer, device=device))


def interpreted(folder):
    torch.manual_seed(0)
    own = Interpreted(folder, ops=("layer_prepare", "layer_rows", "layer_index", "sparse_mla", *MIXED_GLUE))
    ours, theirs = own.layer_class(), own.layer_class(is_reference=True)
    weights = checkpoint(CONFIG)
    layer, reference = (kind.from_state_dict(CONFIG, weights) for kind in (ours, theirs))
    server, follower = primed(reference), shared_layer(ours.from_state_dict, CONFIG, weights)
    agrees_with_the_lists(layer, copy.deepcopy(server), follower=follower)
    alone = primed(reference, contexts=(0,), counts=(130,))
    assert (
        error(copy.deepcopy(alone).serve(layer, [(130,)], max_seq_len=130), alone.serve(reference, [(130,)]))
        < FP16_ERROR
    )
    a_longer_prefill_voids_the_call(Trial(own, "cpu", FP16), layer, server)


@pytest.mark.slow
def test_in_the_interpreter(process, tmp_path):
    process.call(600, interpreted, tmp_path)
