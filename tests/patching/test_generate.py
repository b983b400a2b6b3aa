"""generate on a patched model, against the stock model in float32."""

import copy

import pytest
import torch

import autotune
from tests.layer.serving import FP16_ERROR, error
from tests.patching.models import (
    ALL_OUTPUTS,
    CACHE,
    FAMILIES,
    assert_generated,
    extended,
    pair_of,
    prompts,
    stock_model,
    transformers,
)

WAYS = {
    "sampled": {"do_sample": True, "num_return_sequences": 2},
    "uncached": {"use_cache": False},
    "static": {"cache_implementation": "static"},
    "chunked": {"prefill_chunk_size": 4},
    "static chunks of one": {"cache_implementation": "static", "prefill_chunk_size": 1},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_left_padded_batches_match_in_turn_and_past_the_first_capacity(kernels, name):
    ours, stock = pair_of(kernels, name, rope_interleave=False)  # which DeepSeek-V2 ignores
    for lengths, capacity in (((56, 1, 30), 128), ((3,), 64)):
        ids, mask = prompts(*lengths)
        output = ours.generate(ids, attention_mask=mask, max_new_tokens=11, **ALL_OUTPUTS)
        assert_generated(output, stock, mask)
        assert output[CACHE].layers[0].pages.capacity == capacity


@pytest.mark.parametrize("way", WAYS)
def test_other_ways_to_generate_match(pair, way):
    (ours, stock), (ids, mask) = pair, prompts(9, 3)
    assert_generated(ours.generate(ids, attention_mask=mask, max_new_tokens=3, **WAYS[way], **ALL_OUTPUTS), stock, mask)


def test_a_returned_cache_and_its_copy_each_go_on_with_a_padded_second_turn(pair):
    (ours, stock), (ids, mask) = pair, prompts(9, 3)
    first = ours.generate(ids, attention_mask=mask, max_new_tokens=3, cache_implementation="static", **ALL_OUTPUTS)
    for cache in (copy.deepcopy(first[CACHE]), first[CACHE]):
        more, more_mask = prompts(2, 60)
        ids, both = torch.cat([first.sequences, more], 1), torch.cat([extended(mask, 12), more_mask], 1)
        output = ours.generate(ids, attention_mask=both, max_new_tokens=3, **{CACHE: cache}, **ALL_OUTPUTS)
        assert_generated(output, stock, both)


def test_beams_match(pair):
    ids, mask = prompts(9, 3)
    options = {"attention_mask": mask, "max_new_tokens": 5, "num_beams": 3, "output_scores": True, **ALL_OUTPUTS}
    ours, theirs = (model.generate(ids, **options) for model in pair)
    assert ours.beam_indices.diff().any()
    assert torch.equal(ours.sequences, theirs.sequences) and torch.equal(ours.beam_indices, theirs.beam_indices)


def test_rejected_guesses_leave_the_cache(pair):
    (ours, stock), ids = pair, torch.arange(1, 96).repeat(1, 2)[:, :100]  # so that every token has a guess
    output = ours.generate(ids, max_new_tokens=5, prompt_lookup_num_tokens=3, **ALL_OUTPUTS)
    assert_generated(output, stock, torch.ones_like(ids))


@torch.no_grad()
def test_a_draft_layer_guesses_as_it_does_for_the_stock_model(kernels, tmp_path, monkeypatch):
    model = stock_model(num_hidden_layers=3)
    model.config.num_hidden_layers, draft = 2, model.model.layers[2]
    draft.enorm, draft.hnorm, norm = (copy.deepcopy(draft.input_layernorm) for _ in range(3))
    draft.shared_head, draft.eh_proj = torch.nn.ModuleDict({"norm": norm}), torch.nn.Linear(384, 192, bias=False)
    model.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    stock, ours = load(tmp_path), autotune.patch_transformers(load(tmp_path, dtype=torch.float16), kernels)
    (ids, mask), drafts, forward = prompts(9), [], transformers.modeling_layers.MtpModel.forward

    def recorded(*arguments, **keywords):
        drafts.append((out := forward(*arguments, **keywords))[1][0])
        return out

    monkeypatch.setattr(transformers.modeling_layers.MtpModel, "forward", recorded)
    for one in (stock, ours):
        one._keys_to_ignore_on_load_unexpected = {r"model\.layers\.2.*"}  # how transformers finds a draft layer
        output = one.generate(ids, use_mtp=True, max_new_tokens=4, **ALL_OUTPUTS)
    assert_generated(output, stock, mask)
    theirs, own = torch.cat(drafts).chunk(2)
    assert error(own, theirs) < FP16_ERROR


def test_a_cache_counts_as_initialized_once_it_is_filled(pair):
    ids = prompts(3)[0]
    assert [model(ids)[CACHE].is_initialized for model in pair] == [True, True]


def test_what_generate_cannot_do_is_refused(pair):
    ours, (ids, mask) = pair[0], prompts(5, 3)
    with pytest.raises(ValueError, match="padding_side='left'"):
        ours.generate(ids.flip(1), attention_mask=mask.flip(1), max_new_tokens=2)
    cache = transformers.DynamicCache()
    cache.offloading = True
    with pytest.raises(ValueError, match="cannot use an offloading DynamicCache"):
        ours.generate(ids, attention_mask=mask, max_new_tokens=2, **{CACHE: cache})
