"""New weights reach a patched model's indexers, and are saved, also where wq_b and q_b_proj share one storage."""

import copy

import pytest
import torch

import autotune
from tests.layer.serving import E4M3_ERROR, error
from tests.patching.models import CACHE, assert_logits, fp8_model, pair_of, prompts, stock_model, transformers
from tests.patching.test_updates import WAYS, in_place, reloaded, state_of, through_data

NAME = "glm-5"
IN_FP8 = [f"{name}.weight" for name in ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "indexer.wq_b", "indexer.wk")]


@pytest.fixture(scope="module")
def new():
    torch.manual_seed(1)
    return stock_model(NAME)


@pytest.mark.parametrize("way", WAYS)
@torch.no_grad()
def test_new_weights_reach_the_indexers(kernels, new, way):
    (ours, stock), (ids, mask) = pair_of(kernels, NAME), prompts(50)
    ours(ids[:, :2])
    WAYS[way](ours, state_of(new))
    stock.load_state_dict(new.state_dict())
    assert_logits(ours(ids).logits, stock, ids, mask)


def test_the_matrices_are_in_the_layers_memory_after_a_copy_and_a_cast(kernels):
    model = copy.deepcopy(pair_of(kernels, NAME)[0]).bfloat16()
    attention = model.model.layers[0].self_attn
    indexer, layer = attention.indexer, attention.tied.layer
    parts = indexer.wq_b, attention.q_b_proj, indexer.wk, indexer.weights_proj
    buffers = layer.index_q, layer.q_b, layer.index_kw, layer.index_kw[128:]
    assert [part.weight.data_ptr() for part in parts] == [buffer.data_ptr() for buffer in buffers]
    assert layer.index_q.data_ptr() + layer.index_q.nbytes == layer.q_b.data_ptr()


@torch.no_grad()
def test_a_pickled_model_gives_the_same_logits(kernels, new):
    model, ids = autotune.patch_transformers(copy.deepcopy(new).half(), kernels), prompts(40)[0]
    assert torch.equal(reloaded(model)(ids).logits, model(ids).logits)


@torch.no_grad()
def test_a_loaded_model_follows_its_float32_head_weights_and_saves_the_stock_checkpoint(kernels, new, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    stock, (ids, mask) = pair_of(kernels, NAME)[1], prompts(50)
    stock.save_pretrained(tmp_path / "old")
    model = autotune.patch_transformers(load(tmp_path / "old", dtype=torch.float16), stock.picks.recording(kernels))
    assert model.model.layers[0].self_attn.indexer.weights_proj.weight.dtype == torch.float32
    through_data(model, new.state_dict())
    stock.load_state_dict(new.state_dict())
    assert_logits(model(ids).logits, stock, ids, mask)
    model.save_pretrained(tmp_path / "new")
    torch.testing.assert_close(
        load(tmp_path / "new", dtype=torch.float32).state_dict(), new.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize("stored", [lambda model: copy.deepcopy(model).half(), fp8_model], ids=["16 bits", "fp8"])
def test_a_saver_that_drops_tied_weights_keeps_them_all(kernels, new, tmp_path, stored):
    safetensors, stock = pytest.importorskip("safetensors.torch"), stored(new)
    safetensors.save_model(autotune.patch_transformers(copy.deepcopy(stock), kernels), tmp_path / "model.safetensors")
    saved = safetensors.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, dict(stock.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("update", [in_place, through_data])
@torch.no_grad()
def test_new_fp8_weights_reach_the_indexers(kernels, update):
    old, new = (fp8_model(stock_model("deepseek-v3.2"), IN_FP8) for _ in range(2))
    (model, fresh), ids = (autotune.patch_transformers(one, kernels) for one in (old, new)), prompts(50)[0]
    assert error(model(ids).logits[0], fresh(ids).logits[0]) > E4M3_ERROR
    update(model, fresh.state_dict())
    ours, theirs = (one(ids[:, 49:], **{CACHE: one(ids[:, :49])[CACHE]}).logits for one in (model, fresh))
    assert torch.equal(ours, theirs)
