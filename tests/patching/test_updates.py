"""New weights reach a patched model's attention however they come, and leave it whole."""

import copy
import io

import pytest
import torch
from torch.nn.utils import prune

import autotune
from tests.layer.serving import error
from tests.patching.models import CACHE, assert_logits, fp8_model, prompts, stock_model, transformers


@torch.no_grad()
def in_place(model, state):
    for name, parameter in model.named_parameters():
        parameter.copy_(state[name])


def through_data(model, state):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(state[name])


def by_assignment(model, state):
    for name, parameter in model.named_parameters():
        parameter.data = state[name]


WAYS = {
    "strict": lambda model, state: model.load_state_dict(state),
    "not strict": lambda model, state: model.load_state_dict(state, strict=False),
    "assigned": lambda model, state: model.load_state_dict(state, assign=True),
    "in place": in_place,
    "through data": through_data,
    "new data": by_assignment,
}


@pytest.fixture(scope="module")
def new():
    torch.manual_seed(1)
    return stock_model()


def state_of(stock):
    return {name: tensor.half() for name, tensor in stock.state_dict().items()}


def assert_serves(model, stock):
    ids, mask = prompts(6, 2)
    with torch.no_grad():
        assert_logits(model(ids, mask).logits, stock, ids, mask)


@pytest.mark.parametrize("way", WAYS)
def test_new_weights_reach_attention(pair, new, way):
    model = copy.deepcopy(pair[0])
    assert_serves(model, pair[1])
    WAYS[way](model, state_of(new))
    assert_serves(model, new)


class Doubled(torch.nn.Module):
    def __init__(self, projection):
        super().__init__()
        self.weight = projection.weight

    def forward(self, x):
        return 2 * x @ self.weight.T


UNRUN = {
    "o_proj has a hook": lambda attention: attention.o_proj.register_forward_hook(lambda _, inputs, out: 2 * out),
    "kv_b_proj has a hook": lambda attention: prune.l1_unstructured(attention.kv_b_proj, "weight", 0.5),
    "kv_a_layernorm has a hook or a forward": lambda attention: setattr(attention.kv_a_layernorm, "forward", abs),
    "o_proj is a .*Doubled": lambda attention: setattr(attention, "o_proj", Doubled(attention.o_proj)),
}


@pytest.mark.parametrize("message", UNRUN)
def test_a_change_that_the_layer_would_not_run_is_refused(pair, message):
    model = copy.deepcopy(pair[0])
    assert_serves(model, pair[1])
    UNRUN[message](model.model.layers[1].self_attn)
    with pytest.raises(ValueError, match=rf"layers\[1\].self_attn.{message}"):
        model(prompts(6, 2)[0])


def test_a_stock_projection_can_take_the_place_of_one(pair, new):
    model, stock = map(copy.deepcopy, pair[:2])
    stock.model.layers[1].self_attn.o_proj = projection = new.model.layers[1].self_attn.o_proj
    model.model.layers[1].self_attn.o_proj = copy.deepcopy(projection).half()
    assert_serves(model, stock)


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("change", [lambda m: m, lambda m: m.float().half(), lambda m: m.share_memory(), reloaded])
def test_tensors_that_were_handed_out_before_a_call_stay_the_models(pair, new, change):
    model = change(copy.deepcopy(pair[0]))
    held = model.state_dict()
    assert_serves(model, pair[1])
    for name, tensor in state_of(new).items():
        held[name].copy_(tensor)
    assert_serves(model, new)
    assert_serves(*pair)


def test_assigned_tensors_stay_shared_until_the_model_is_patched_again(pair, new):
    model, trainer = copy.deepcopy(pair[0]), state_of(pair[1])
    model.load_state_dict(trainer, assign=True)
    assert_serves(model, pair[1])
    for name, tensor in state_of(new).items():
        trainer[name].copy_(tensor)
    assert_serves(model, new)
    attention = autotune.patch_transformers(model).model.layers[0].self_attn
    assert attention.o_proj.weight.data_ptr() == attention.tied.layer.o.data_ptr()
    assert_serves(model, new)


def test_norms_that_are_kept_in_float32_are_updated_too(kernels, pair, new):
    model = copy.deepcopy(pair[1]).half()
    for block in model.model.layers:
        block.self_attn.q_a_layernorm.float(), block.self_attn.kv_a_layernorm.float()
    through_data(autotune.patch_transformers(model, kernels), state_of(new))
    assert_serves(model, new)


def test_a_model_from_inference_mode_is_updated_there(kernels, pair, new):
    with torch.inference_mode():
        model = copy.deepcopy(pair[1]).half()
    assert_serves(autotune.patch_transformers(model, kernels), pair[1])
    with torch.inference_mode():
        in_place(model, state_of(new))
    assert_serves(model, new)


@pytest.mark.parametrize("names", [None, ["q_a_proj.weight", "kv_b_proj.weight"]], ids=["all", "some"])
@torch.no_grad()
def test_new_fp8_weights_reach_prefill_and_decode(kernels, pair, new, names):
    model, fresh = (autotune.patch_transformers(fp8_model(one, names), kernels) for one in (pair[1], new))
    ids, twin = prompts(6)[0], copy.deepcopy(model)
    cache = fresh(ids[:, :5])[CACHE]

    def step(one):
        return one(ids[:, 5:], **{CACHE: copy.deepcopy(cache)}).logits[0]

    assert error(step(model), step(fresh)) > 0.5
    in_place(model, fresh.state_dict())
    through_data(twin, fresh.state_dict())
    assert torch.equal(twin(ids).logits, fresh(ids).logits)
    assert torch.equal(step(model), step(fresh)) and torch.equal(step(twin), step(fresh))


@pytest.mark.parametrize("patched", [lambda model: model, lambda model: model.model], ids=["whole", "bare decoder"])
def test_a_patched_model_saves_the_stock_checkpoint(kernels, new, tmp_path, patched):
    model = copy.deepcopy(new).half()
    autotune.patch_transformers(patched(model), kernels)
    model.save_pretrained(tmp_path)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    torch.testing.assert_close(saved.half().state_dict(), state_of(new), rtol=0, atol=0)


@pytest.mark.parametrize("stored", [lambda model: copy.deepcopy(model).half(), fp8_model], ids=["16 bits", "fp8"])
def test_a_saver_that_drops_tied_weights_keeps_them_all(kernels, new, tmp_path, stored):
    """It looks for tensors with one storage, as accelerate does."""
    safetensors, stock = pytest.importorskip("safetensors.torch"), stored(new)
    model = autotune.patch_transformers(copy.deepcopy(stock), kernels)
    safetensors.save_model(model, tmp_path / "model.safetensors")
    saved = safetensors.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(saved, dict(stock.state_dict()), rtol=0, atol=0)


def test_a_state_with_each_layers_own_tensors_is_loaded(kernels, pair, new):
    """Release 0.1.0 gave such states."""
    state = {name: tensor for name, tensor in state_of(new).items() if "self_attn" not in name}
    for index in range(len(new.model.layers)):
        prefix = f"model.layers.{index}.self_attn."
        layer = kernels.MLALayer.from_state_dict(new.config.to_dict(), state_of(new), prefix=prefix)
        state |= layer.state_dict(prefix=f"{prefix}layer.")
    (model := copy.deepcopy(pair[0])).load_state_dict(state)
    torch.testing.assert_close(model.state_dict(), state_of(new), rtol=0, atol=0)
    assert_serves(model, new)


def test_a_module_that_replaces_a_projection_is_not_passed_over(pair):
    attention = (model := copy.deepcopy(pair[0])).model.layers[0].self_attn
    attention.o_proj = torch.nn.Sequential(attention.o_proj)
    with pytest.raises(ValueError, match=r"o_proj is a .*Sequential"):
        model(prompts(3)[0])


def test_a_backward_pass_to_attention_alone_is_refused(pair):
    model, ids = copy.deepcopy(pair[0]).requires_grad_(False), prompts(4)[0]
    for trained in (model.lm_head, model.model.layers[-1].self_attn):
        trained.requires_grad_(True)
    with pytest.raises(RuntimeError, match="has no gradient"):
        model(ids, labels=ids).loss.backward()
