"""What patching does to a model, and which models it leaves alone."""

import copy
import gc
import subprocess
import sys
import types
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import autotune
from tests.layer.serving import E4M3_ERROR, error
from tests.patching.models import CACHE, assert_logits, fp8_model, prompts, stock_model, transformers


def test_importing_autotune_needs_neither_torch_nor_transformers():
    code = (
        "import sys, autotune; autotune.patch_transformers; sys.exit(bool({'torch', 'transformers'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_old_weights_are_freed_and_a_second_patch_changes_nothing(kernels, monkeypatch):
    stock, (ids, mask) = stock_model(), prompts(6, 2)
    model = copy.deepcopy(stock).half()
    old = [
        weakref.ref(weight.untyped_storage())
        for name, weight in model.named_parameters()
        if "proj" in name and "self_attn" in name
    ]
    monkeypatch.setattr(autotune, "load", lambda: kernels)
    assert autotune.patch_transformers(model) is model
    assert old and not any(storage() is not None for storage in old)
    modules = list(model.modules())
    assert list(autotune.patch_transformers(autotune.patch_transformers(model), kernels).modules()) == modules
    with pytest.raises(ValueError, match="another package"):
        autotune.patch_transformers(model, types.SimpleNamespace(MLALayer=int))

    twin = copy.deepcopy(model)
    torch.nn.init.zeros_(model.model.norm.weight)
    assert_logits((output := twin(ids, mask)).logits, stock, ids, mask)
    with pytest.raises(ValueError, match=r"the model has 2 layers in torch\.bfloat16"):
        twin.bfloat16()(ids, **{CACHE: output[CACHE]})


@torch.no_grad()
def test_a_cache_is_freed_with_no_help_from_the_collector(pair):
    gc.disable()
    try:
        cache = pair[0].generate(prompts(3)[0], max_new_tokens=2, return_dict_in_generate=True)[CACHE]
        rows = weakref.ref(cache.layers[0].pages.buffers.rows[0])
        del cache
        assert rows() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}])
def test_no_tensor_has_a_row_and_a_column_for_each_token(pair, monkeypatch, kernels, options):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            shapes.append(getattr(out, "shape", ()))
            return out

    shapes, (ids, mask) = [], prompts(301, 7)
    monkeypatch.setattr(kernels.MLALayer, "forward", lambda _, hidden, *tables, **bounds: hidden)  # the CPU's is dense
    with Watch():
        pair[0].generate(ids, attention_mask=mask, max_new_tokens=1, **options)
    assert max(sum(size in (301, 302) for size in shape) for shape in shapes) == 1


def test_block_fp8_attention_keeps_its_codes(kernels):
    stock, (ids, _) = stock_model(), prompts(6)
    model = autotune.patch_transformers(fp8_model(stock), kernels).bfloat16().half()
    assert last(model).tied.layer.o.dtype == torch.uint8
    with torch.no_grad():
        assert error(model(ids).logits[0], stock(ids).logits[0]) < E4M3_ERROR


class Adapter(torch.nn.Linear):
    pass


def last(model):
    return model.model.layers[-1].self_attn


UNFIT = {
    "torch.float32": lambda model: model.float(),
    "cpu, meta": lambda model: last(model).to("meta"),
    r"layers\[1\].self_attn.o_proj is a .*Adapter": lambda model: setattr(last(model).o_proj, "__class__", Adapter),
    "o_proj.bias": lambda model: setattr(last(model).o_proj, "bias", torch.nn.Parameter(torch.ones(192))),
    "plain RoPE and YaRN only": lambda model: model.config.rope_parameters.update(rope_type="dynamic"),
    "sliding_window is 4, which is not supported": lambda model: setattr(model.config, "sliding_window", 4),
    "wrapped the decoder's forward": lambda model: setattr(model.model, "forward", model.model.forward),
    "o_proj has a hook": lambda model: last(model).o_proj.register_forward_hook(lambda _, inputs, out: 2 * out),
    "self_attn has a hook": lambda model: last(model).register_forward_pre_hook(lambda _, inputs: None),
    "a forward of its own": lambda model: setattr(last(model).o_proj, "forward", last(model).o_proj.forward),
    "softmax scale": lambda model: setattr(last(model), "scaling", 2 * last(model).scaling),
    "changed after loading": lambda model: model.config.rope_parameters.update(rope_theta=1e6),
}


@pytest.mark.parametrize("message", UNFIT)
def test_an_unfit_model_is_refused_and_stays_as_it_was(kernels, message):
    UNFIT[message](model := stock_model().half())
    before = [(module, set(vars(module))) for module in model.modules()]
    with pytest.raises((TypeError, ValueError), match=message):
        autotune.patch_transformers(model, kernels)
    assert [(module, set(vars(module))) for module in model.modules()] == before


@torch.no_grad()
def test_the_hooks_that_transformers_leaves_behind_are_no_obstacle(kernels):
    stock, (ids, mask) = stock_model(), prompts(6, 2)
    model = copy.deepcopy(stock).half()
    model(ids, output_hidden_states=True)

    assert last(model)._forward_hooks
    assert_logits(autotune.patch_transformers(model, kernels)(ids, mask).logits, stock, ids, mask)


def test_other_models_packages_versions_and_dropout_are_refused(kernels, monkeypatch):
    model = stock_model(attention_dropout=0.1).half()
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=8, num_hidden_layers=1, vocab_size=8)
    with pytest.raises(ValueError, match="LlamaModel cannot be patched"):
        autotune.patch_transformers(transformers.LlamaModel(config), kernels)
    with pytest.raises(TypeError, match="not Linear"):
        autotune.patch_transformers(torch.nn.Linear(1, 1), kernels)
    with pytest.raises(ValueError, match="package that has MLALayer"):
        autotune.patch_transformers(model, types.ModuleType("gemm_only"))
    with pytest.raises(ValueError, match=r"call model\.eval"):
        autotune.patch_transformers(model, kernels).train()(prompts(2)[0])
    monkeypatch.setattr("autotune.patching.support.transformers.__version__", "5.9.0")
    with pytest.raises(ValueError, match=r"transformers 5\.9\.0 cannot"):
        autotune.patch_transformers(model, kernels)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_decoders_norms_round_as_the_stock_ones_and_a_users_own_stays(kernels, dtype, device):
    """The squares of these would overflow in fp16."""
    model, own = stock_model().to(device, dtype), lambda hidden: hidden
    model.model.layers[0].input_layernorm.forward = own
    norm = autotune.patch_transformers(model, kernels).model.norm
    hidden = torch.randn(50, len(norm.weight), device=device).mul_(1000).to(dtype)
    torch.nn.init.normal_(norm.weight)

    with torch.autocast(device, dtype):
        ours, stock = norm(hidden), type(norm).forward(norm, hidden)
    torch.testing.assert_close(ours, stock, rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert (ours != stock).float().mean() < 0.01
    assert "forward" in vars(norm) and model.model.layers[0].input_layernorm.forward is own
