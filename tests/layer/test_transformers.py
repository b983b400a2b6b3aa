"""The layer on CPU tensors against the attention modules of transformers, which see each request whole, in float32."""

import copy
import functools
import importlib

import pytest
import torch

from autotune.runtime.layer.config import read_config
from autotune.workloads.models import presets, read_model
from tests.layer.models import FP8, ROPES, checkpoint, config_of, quantized, yarn
from tests.layer.serving import E4M3_ERROR, FORMS, FP16_ERROR, STEPS, Server, error, requests_for
from tests.layer.spies import intercept

transformers = pytest.importorskip("transformers")

OTHER_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
VARIANTS = [
    {"rope_interleave": False},
    {"rope_scaling": None},
    {"rope_scaling": yarn(40) | {"mscale": 2.0}},
    {"rope_scaling": None, "rope_parameters": OTHER_YARN},
    {"rope_scaling": None, "rope_parameters": OTHER_YARN | {"attention_factor": 0.8, "truncate": False}},
    {"rope_interleave": None},
    {"rope_scaling": OTHER_YARN | {"truncate": None, "beta_fast": None, "beta_slow": 0, "attention_factor": None}},
    {"rope_scaling": OTHER_YARN | {"factor": None}, "max_position_embeddings": 1024},
    {"original_max_position_embeddings": 64},
    {"rope_scaling": {"type": "yarn", "factor": 4.0}, "max_position_embeddings": 64},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
]


def stock_config(config):
    """Kimi K2's own code is DeepSeek-V3's."""
    given = {key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"}
    kind = transformers.CONFIG_MAPPING[given.pop("model_type").replace("kimi_k2", "deepseek_v3")]
    return kind(**given | {"num_key_value_heads": given["num_attention_heads"], "attn_implementation": "eager"})


def modules(config, layer_idx=0):
    theirs = stock_config(config)
    modeling = importlib.import_module(type(theirs).__module__.replace("configuration_", "modeling_"))
    family = type(theirs).__name__.removesuffix("Config")
    attention, rotary = (getattr(modeling, family + part) for part in ("Attention", "RotaryEmbedding"))
    return attention(theirs, layer_idx), rotary(theirs)


@torch.no_grad()
def oracle(config, weights, requests):
    module, rotary = modules(config)
    module.load_state_dict(weights)
    outputs = []
    for request in requests:
        hidden, length = request.float()[None], len(request)
        mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
        angles = rotary(hidden, torch.arange(length)[None])
        outputs.append(module(hidden_states=hidden, position_embeddings=angles, attention_mask=mask)[0][0])
    return torch.cat(outputs)


def test_every_dense_preset_is_compared():
    assert {name for name in presets() if read_model(name).is_mla and not read_model(name).index_topk} == set(ROPES)


@pytest.mark.parametrize(
    ("name", "changes"), [*((name, {}) for name in ROPES), *(("deepseek-v3", v) for v in VARIANTS)]
)
def test_every_form_matches(kernels, name, changes):
    config = config_of(name, **changes)
    weights, requests = checkpoint(config), requests_for(config)
    layer, theirs = kernels.MLALayer.from_state_dict(config, weights), oracle(config, weights, requests)
    for form, options in ({"chosen": {}} | FORMS).items():
        assert error(Server(requests).serve(layer, STEPS, **options), theirs) < FP16_ERROR, form

    module, rotary = modules(config)  # short requests hardly turn the slow pairs, which are YaRN's
    torch.testing.assert_close(torch.tensor(read_config(config).rope.frequencies), rotary.inv_freq, rtol=1e-6, atol=0)
    assert layer.shape.softmax_scale == pytest.approx(module.scaling)
    assert kernels.MLALayer.from_state_dict(module.config.to_dict(), module.state_dict(), eps=1e-6).shape == layer.shape


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "glm-4.7-flash"])
def test_the_ranks_add_up_in_bf16_among_padded_rows(kernels, name):
    config = config_of(name)
    weights, requests = checkpoint(config, torch.bfloat16), requests_for(config, dtype=torch.bfloat16)
    ranks = [kernels.MLALayer.from_state_dict(config, weights, tp=2, rank=rank) for rank in range(2)]
    theirs = oracle(config, weights, requests)
    for form, options in FORMS.items():
        ours = sum(Server(requests).serve(layer, STEPS, before=1, after=2, **options).float() for layer in ranks)
        assert error(ours, theirs) < 8 * FP16_ERROR, form


@pytest.mark.parametrize(
    ("name", "changes", "names"),
    [
        ("deepseek-v3", {"q_lora_rank": 200}, None),  # q_a ends inside a block, and so does every other head of q_b
        ("deepseek-v2-lite", {}, None),
        ("glm-4.7-flash", {}, None),  # blocks of kv_b straddle its heads
        ("kimi-k2", {}, ["q_a_proj.weight", "o_proj.weight"]),
    ],
)
def test_fp8_weights_match_on_each_rank(kernels, monkeypatch, name, changes, names):
    config = config_of(name, **changes)
    (stored, real), requests = quantized(checkpoint(config), names), requests_for(config)
    theirs, scheme = oracle(config, real, requests), FP8 | {"scale_fmt": "ue8m0" if "lite" in name else None}
    load = functools.partial(kernels.MLALayer.from_state_dict, config | {"quantization_config": scheme}, stored)

    def worst(tp):
        ranks, forms = [load(tp=tp, rank=rank) for rank in range(tp)], (FORMS["chunks"], FORMS["absorbed"])
        terms = ([Server(requests).serve(layer, STEPS, **form).float() for layer in ranks] for form in forms)
        return max(error(sum(outputs), theirs) for outputs in terms)

    def unrounded(_real, x, weight, weight_scale, ue8m0, out, **_):
        assert ue8m0 == ("lite" in name)
        blocks = torch.kron(weight_scale, torch.ones(128, 128))[: weight.shape[0], : weight.shape[1]]
        out.copy_(x.float() @ (weight.view(torch.float8_e4m3fn).float() * blocks).T)

    assert worst(tp=2) < E4M3_ERROR
    # Rounded activations would hide a small fault in the weights.
    intercept(monkeypatch, kernels, "products.fp8_gemm", unrounded)
    assert worst(tp=4) < FP16_ERROR


@pytest.mark.parametrize("kv_scale", [None, 0.02, torch.tensor(0.02)])
def test_an_e4m3_cache_matches_and_the_forms_agree_on_it(kernels, kv_scale):
    config = config_of("deepseek-v3")
    weights, requests = checkpoint(config), requests_for(config)
    layer = kernels.MLALayer.from_state_dict(config, weights)
    whole, *others = (
        Server(requests, torch.float8_e4m3fn).serve(layer, STEPS, kv_scale=kv_scale, **options)
        for options in FORMS.values()
    )
    assert error(whole, oracle(config, weights, requests)) < E4M3_ERROR
    assert max(error(other, whole) for other in others) < FP16_ERROR
