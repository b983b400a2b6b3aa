"""Patched DeepSeek-V3.2 and GLM-5 models against the stock ones, on contexts that are longer than index_topk."""

import copy

import pytest
import torch

import autotune
from tests.layer.sparse_serving import TOP_K
from tests.patching.models import (
    ALL_OUTPUTS,
    CACHE,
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
from tests.patching.test_generate import WAYS


@pytest.fixture(scope="module", params=SPARSE_FAMILIES)
def pair(kernels, request):
    torch.manual_seed(0)
    return pair_of(kernels, request.param)


def test_a_padded_batch_matches_past_the_first_capacity(pair):
    (ours, stock), (ids, mask) = pair, prompts(56, 1, 20)
    output = ours.generate(ids, attention_mask=mask, max_new_tokens=11, **ALL_OUTPUTS)
    assert_generated(output, stock, mask)
    assert output[CACHE].layers[0].pages.capacity == 128


@pytest.mark.parametrize("way", ["sampled", "uncached", "static", "chunked"])
def test_other_ways_to_generate_match(pair, way):
    (ours, stock), (ids, mask) = pair, prompts(38, 30)
    assert_generated(ours.generate(ids, attention_mask=mask, max_new_tokens=3, **WAYS[way], **ALL_OUTPUTS), stock, mask)


def test_beams_match(pair):
    assert_beams(*pair, *prompts(62, 40), transformers.DynamicCache())


def test_rejected_guesses_leave_the_cache(pair):
    (ours, stock), ids = pair, torch.arange(1, 96).repeat(1, 2)[:, :100]  # so that every token has a guess
    output = ours.generate(ids, max_new_tokens=5, prompt_lookup_num_tokens=3, **ALL_OUTPUTS)
    assert_generated(output, stock, torch.ones_like(ids))


@torch.no_grad()
def test_a_copy_of_a_cache_is_cropped_picked_from_and_goes_on_with_a_padded_turn(pair):
    (ours, stock), (ids, mask) = pair, prompts(90, 50)
    cache = copy.deepcopy(ours(ids, mask, positions_of(mask))[CACHE])
    cache.crop(-20)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    cache.reorder_cache(torch.tensor([1, 0, 0]))
    stock.picks.select(order := [0, 1, 1])
    more, more_mask = prompts(70, 2, 30)
    ids, mask = torch.cat([ids[order, :70], more], 1), torch.cat([mask[order, :70], more_mask], 1)
    assert_logits(ours(more, mask, positions_of(mask)[:, 70:], cache).logits, stock, ids, mask)


@torch.no_grad()
def test_only_layers_that_share_a_selection_get_one(kernels, monkeypatch):
    ours, stock = pair_of(kernels, "glm-5")
    unrecorded, (ids, mask) = autotune.patch_transformers(copy.deepcopy(stock).half(), kernels), prompts(40, 30)
    assert_logits(logits := ours(ids, mask).logits, stock, ids, mask)
    calls, forward = [], kernels.MLALayer.forward

    def recorded(*arguments, **options):
        calls.append(options)
        return forward(*arguments, **options)

    monkeypatch.setattr(kernels.MLALayer, "forward", recorded)
    assert torch.equal(unrecorded(ids, mask).logits, logits)
    alone, written, *read, last = (call["selection"] for call in calls)
    assert alone is None and last is None and all(one is written for one in read) and written.shape == (70, TOP_K)
    assert ["index_cache" in call for call in calls] == [True, True, False, False, True]


@torch.no_grad()
def test_a_long_prefill_within_index_topk_matches_and_so_do_the_tokens_past_it(kernels):
    (ours, stock), (ids, mask) = pair_of(kernels, "glm-5", index_topk=140), prompts(160, 23)
    first = ours(ids[:, :136], mask[:, :136])
    logits = torch.cat([first.logits, ours(ids[:, 136:], mask, None, first[CACHE]).logits], 1)
    assert_logits(logits, stock, ids, mask)


def test_a_cache_of_a_model_with_other_indexers_is_refused(kernels):
    ids = prompts(3)[0]
    sparse, dense = (pair_of(kernels, name)[0] for name in ("deepseek-v3.2", "deepseek-v3"))
    with pytest.raises(ValueError, match=r"but the model has .* with an indexer in layers \[0, 1\]"):
        sparse(ids, **{CACHE: dense(ids)[CACHE]})


@pytest.mark.parametrize("name", SPARSE_FAMILIES)
@torch.no_grad()
def test_keys_that_stock_attention_ignores_are_ignored(kernels, name):
    keys = {"rope_interleave": False, "indexer_rope_interleave": name != "glm-5", "mtp_mlp_layer_types": ["sparse"]}
    ours, stock = pair_of(kernels, name, **keys)
    ids, mask = prompts(60)
    assert_logits(ours(ids).logits, stock, ids, mask)


def indexer(model):
    return model.model.layers[1].self_attn.indexer


UNRUN = {
    "indexer has a hook": lambda model: indexer(model).register_forward_hook(lambda _, inputs, out: out.flip(1)),
    "indexer.wk has a hook": lambda model: indexer(model).wk.register_forward_hook(lambda _, inputs, out: -out),
    "indexer.k_norm is a .*RMSNorm": lambda model: setattr(indexer(model), "k_norm", model.model.norm),
    "indexer.wq_b is a .*Sequential": lambda model: setattr(
        indexer(model), "wq_b", torch.nn.Sequential(indexer(model).wq_b)
    ),
}
UNFIT = UNRUN | {
    "picks 24 keys, but config.index_topk is 8": lambda model: setattr(model.config, "index_topk", 8),
    "k_norm.eps is 0.1": lambda model: setattr(indexer(model).k_norm, "eps", 0.1),
    "no layer before it picks keys": lambda model: setattr(model.model.layers[0].self_attn, "indexer", None),
    "makes it a shared layer": lambda model: setattr(model.config, "indexer_types", ["full"] + 4 * ["shared"]),
}


@pytest.mark.parametrize("message", UNFIT)
def test_an_unfit_indexer_is_refused_and_the_model_stays_as_it_was(kernels, message):
    UNFIT[message](model := stock_model("glm-5").half())
    before = [(module, set(vars(module))) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        autotune.patch_transformers(model, kernels)
    assert [(module, set(vars(module))) for module in model.modules()] == before


@pytest.mark.parametrize("message", UNRUN)
def test_a_later_change_to_an_indexer_that_would_not_run_is_refused(pair, message):
    UNRUN[message](model := copy.deepcopy(pair[0]))
    with pytest.raises(ValueError, match=rf"layers\[1\].self_attn.{message}"):
        model(prompts(3)[0])
