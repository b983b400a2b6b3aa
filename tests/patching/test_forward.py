"""Loops that call a patched model by hand: each call is right, or is refused and leaves the cache as it was."""

import copy

import pytest
import torch

import autotune
from autotune.patching import pages, steps
from tests.layer.serving import FP16_ERROR, error
from tests.patching.models import (
    CACHE,
    SPARSE_FAMILIES,
    assert_logits,
    extended,
    pair_of,
    positions_of,
    prompts,
    stock_model,
    transformers,
)

MASKS = {
    "left": [[0, 0, 0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1, 1, 1]],
    "right": [[1, 1, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 1, 1, 1]],
    "holes": [[1, 0, 1, 1, 0, 1, 0, 1], [0, 1, 1, 0, 1, 1, 1, 1]],
}


@pytest.fixture(scope="module", params=["deepseek-v3", *SPARSE_FAMILIES])
def pair(kernels, request):
    torch.manual_seed(0)
    return pair_of(kernels, request.param)


@pytest.mark.parametrize("shape", MASKS)
def test_any_padding_matches_in_a_cache_that_the_caller_keeps(pair, shape):
    (ours, stock), ids, mask = pair, prompts(8, 8)[0], torch.tensor(MASKS[shape])
    cache, logits = transformers.DynamicCache(), []
    for start, end in ((0, 2), (2, 4), (4, 5), (5, 6), (6, 8)):
        positions = positions_of(mask)[:, start:end] + 7 if shape == "holes" else None
        with torch.inference_mode(start == 0):
            logits.append(ours(ids[:, start:end], mask[:, :end], positions, cache).logits.clone())
        assert cache.get_seq_length(1) == end
    assert_logits(torch.cat(logits, 1), stock, ids, mask)


def test_a_cache_can_be_cropped_picked_from_and_reset(pair):
    (ours, stock), (ids, mask) = pair, prompts(9, 2)
    cache = ours(ids, mask, positions_of(mask))[CACHE]
    cache.crop(-3)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([3, 0, 1]))
    cache.reorder_cache(torch.tensor([1, 0, 0]))
    ids, mask = torch.cat([ids[[0, 1, 1], :6], prompts(3, 3, 3)[0]], 1), extended(mask[[0, 1, 1], :6], 9)
    assert_logits(ours(ids[:, 6:], mask, positions_of(mask)[:, 6:], cache).logits, stock, ids, mask)
    cache.reset()
    ids, mask = prompts(4)
    assert_logits(ours(ids, None, None, cache).logits, stock, ids, mask)


def test_embeddings_hidden_states_and_tuples_are_as_in_the_stock_model(pair):
    ids = prompts(5, 5)[0]
    ours, theirs = (
        model.model(inputs_embeds=model.model.embed_tokens(ids), output_hidden_states=True, return_dict=False)
        for model in pair
    )
    assert [type(part) for part in ours] == [type(part) for part in theirs]
    assert error(torch.cat(ours[2]).flatten(0, 1).detach(), torch.cat(theirs[2]).flatten(0, 1).detach()) < FP16_ERROR
    assert pair[0](ids, use_cache=False).get(CACHE) is None


@pytest.mark.parametrize("new", [1, 2])
def test_a_call_that_would_be_wrong_is_refused_and_changes_nothing(pair, new):
    (ours, stock), (ids, mask) = pair, prompts(5 + new, 2 + new)
    cache, positions = ours(ids[:, :5], mask[:, :5], positions_of(mask)[:, :5])[CACHE], positions_of(mask)[:, 5:]
    right = {"input_ids": ids[:, 5:], "attention_mask": mask, "position_ids": positions, CACHE: cache}
    for wrong, message in (
        ({"attention_mask": mask.flip(0)}, "differs from earlier calls"),
        ({"attention_mask": mask[:, 5:]}, "for the 5 cached columns"),
        ({"attention_mask": mask[:, None, None]}, "only a mask of padding"),
        ({"attention_mask": {"full_attention": mask}}, "attention_mask is a dict"),
        ({"position_ids": positions + 1}, "must rise by 1"),
        ({"position_ids": None}, "must rise by 1"),
        ({"position_ids": positions_of(mask)}, "for the new columns"),
        ({"input_ids": ids[:1, 5:], "attention_mask": None, "position_ids": None}, "holds 2 sequences"),
        ({"input_ids": ids[:, :0]}, "at least one"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "always causal"),
        ({"cu_seq_lens_q": torch.tensor([0, 1])}, "packed batch"),
        ({CACHE: stock(ids[:, :5])[CACHE]}, "stock attention filled"),
    ):
        with pytest.raises(ValueError, match=message):
            ours(**right | wrong)
    with pytest.raises(ValueError, match="belongs to a patched model"):
        stock(**right)
    assert_logits(ours(**right).logits, stock, ids, mask)


def test_holes_need_position_ids_and_packed_rows_are_refused(pair):
    ids = prompts(8, 8)[0]
    for arguments in ((torch.tensor(MASKS["holes"]),), (None, torch.arange(8)[None] % 4)):
        with pytest.raises(ValueError, match="must rise by 1"):
            pair[0](ids, *arguments)


@torch.no_grad()
def test_a_null_flag_is_false_as_in_the_stock_model(kernels):
    stock, (ids, mask) = stock_model(), prompts(24)
    stock.config.rope_interleave = None
    assert_logits(autotune.patch_transformers(copy.deepcopy(stock).half(), kernels)(ids).logits, stock, ids, mask)


def test_a_backward_pass_is_refused(pair):
    ids = prompts(4)[0]
    with pytest.raises(RuntimeError, match="has no gradient"):
        pair[0](ids, labels=ids).loss.backward()


@torch.no_grad()
def test_steps_of_the_callers_graph_are_counted_on_the_device(pair, monkeypatch):
    """On the CPU, a call that believes it is captured does what a replay would."""
    (ours, stock), (ids, mask) = pair, prompts(65, 62)
    cache = transformers.StaticCache(ours.config, max_cache_len=64)
    ours(ids[:, :61], mask[:, :61], None, cache)
    with monkeypatch.context() as patch:
        for module in (pages, steps):
            patch.setattr(module, "is_capturing", lambda _: True)
        with pytest.raises(ValueError, match="Leave the mask out"):
            ours(ids[:, 61:62], mask, None, cache)
        logits = [ours(ids[:, at : at + 1], None, None, cache).logits for at in (61, 62)]
        assert cache.get_seq_length() == 61
    logits.append(ours(ids[:, 63:64], mask, None, cache).logits)
    assert_logits(torch.cat(logits, 1), stock, ids[:, :64], mask[:, :64])
    with pytest.raises(ValueError, match="cannot grow"):
        ours(ids[:, 64:], mask, None, cache)
    cache.crop(-1)
    for module in (pages, steps):
        monkeypatch.setattr(module, "is_capturing", lambda _: True)
    ours(ids[:, 63:64], None, None, cache)
    with pytest.raises(ValueError, match="ran past the end"):
        ours(ids[:, 64:], None, None, cache)
