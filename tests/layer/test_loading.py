"""What from_state_dict takes and refuses, and the layer as a torch module."""

import copy
import json
import pickle

import pytest
import torch

from autotune.ops import operation
from autotune.workloads.models import deploy
from tests.layer.models import FP8, checkpoint, config_of, quantized, yarn
from tests.layer.serving import STEPS, Server, error, requests_for

CONFIG = config_of("deepseek-v3", num_attention_heads=2)
WEIGHTS = checkpoint(CONFIG)
STORED, _ = quantized(WEIGHTS)
ABSENT = object()


def changed(values, changes):
    return {key: value for key, value in (values | changes).items() if value is not ABSENT}


def outputs(layer, dtype=torch.float16):
    torch.manual_seed(0)
    steps = [(9, 3), (1, 1)]
    return Server(requests_for(CONFIG, steps, dtype)).serve(layer, steps)


def contents(layer):
    return {name: (x.dtype, x.view(torch.uint8).numpy().tobytes()) for name, x in layer.state_dict().items()}


@pytest.fixture
def load(kernels):
    return kernels.MLALayer.from_state_dict


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_bias": True}, "config.attention_bias is True, which is not supported"),
        ({"kv_lora_rank": ABSENT}, "config.kv_lora_rank is missing, .*MLA models"),
        ({"qk_rope_head_dim": 32}, "config.qk_rope_head_dim is 32, .* 64"),
        ({"v_head_dim": 256}, "config.qk_nope_head_dim is 128, .*128 with 128 or 192 with 256"),
        ({"hidden_size": "192"}, "config.hidden_size is '192'. Give a whole number from 1"),
        ({"q_lora_rank": ABSENT}, "config.q_lora_rank is missing. Give it, or null"),
        ({"q_lora_rank": 100}, "config.q_lora_rank is 100, .*multiple of 8"),
        ({"rope_interleave": "false"}, "config.rope_interleave is 'false'. Give true or false"),
        ({"rope_theta": 1}, "config.rope_theta is 1. Give a number above 1"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "config.rope_scaling.type is 'linear', .*YaRN only"),
        ({"rope_scaling": {"factor": 2}}, "config.rope_scaling.type is missing"),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "llama3"}}, "rope_parameters.rope_type is 'llama3'"),
        ({"rope_scaling": yarn(None)}, "config.rope_scaling.factor is null"),
        ({"rope_scaling": yarn(4) | {"llama_4_scaling_beta": 0.1}}, "rope_scaling.llama_4_scaling_beta is 0.1"),
        ({"partial_rotary_factor": 0.5}, "config.partial_rotary_factor is 0.5"),
        ({"rope_theta": float("nan")}, "config.rope_theta is nan"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config.quant_method is 'awq', .*Dequantise"),
        ({"quantization_config": FP8 | {"weight_block_size": None}}, r"weight_block_size is null, .*\[128, 128\]"),
        ({"quantization_config": FP8 | {"activation_scheme": "static"}}, "activation_scheme is 'static'"),
        ({"quantization_config": FP8 | {"fmt": "e5m2"}}, "quantization_config.fmt is 'e5m2'"),
        ({"text_config": {"kv_lora_rank": 256}}, "config.text_config.kv_lora_rank is 256"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_its_key(load, changes, message):
    with pytest.raises(ValueError, match=message):
        load(changed(CONFIG, changes), STORED)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"o_proj.weight": ABSENT}, ValueError, r"'o_proj.weight'\] is missing. Add it, with shape \[192, 256\]"),
        ({"o_proj.weight": torch.ones(192, 128)}, ValueError, r"'o_proj.weight'\] must be \[192, 256\].*whole tensor"),
        ({"o_proj.weight": None}, TypeError, r"'o_proj.weight'\] must be a torch.Tensor"),
        ({"o_proj.weight": torch.ones(192, 256).char()}, TypeError, r"'o_proj.weight'\] must be .* not torch.int8"),
        ({"o_proj.weight": torch.ones(192, 256, device="meta")}, ValueError, r"'o_proj.weight'\] .* not on meta"),
        ({"o_proj.weight": WEIGHTS["o_proj.weight"]}, ValueError, r"'o_proj.weight_scale_inv'\]: .* is not e4m3"),
        ({"o_proj.weight_scale_inv": ABSENT}, ValueError, r"'o_proj.weight_scale_inv'\] is missing"),
        ({"o_proj.weight_scale_inv": torch.ones(192, 1)}, ValueError, r"'o_proj.weight_scale_inv'\] must be \[2, 2\]"),
        ({"o_proj.bias": torch.ones(192)}, ValueError, r"'o_proj.bias'\]: its projections have no bias"),
        ({"indexer.wk.weight": torch.ones(1)}, ValueError, r"'indexer.wk.weight'\]: a dense attention module"),
    ],
)
def test_a_tensor_that_cannot_be_served_is_refused_by_its_name(load, changes, kind, message):
    with pytest.raises(kind, match=message):
        load(CONFIG, changed(STORED, changes))


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"tp": 3}, ValueError, "tp is 3, which does not divide the 2 num_attention_heads. Choose from: 1, 2"),
        ({"tp": 0}, ValueError, "tp is 0"),
        ({"tp": 2, "rank": 2}, ValueError, "rank is 2, but tp is 2"),
        ({"rank": -1}, ValueError, "rank must not be negative"),
        ({"eps": 0.0}, ValueError, "eps must be positive"),
        ({"dtype": torch.float32}, TypeError, "dtype must be torch.bfloat16 or torch.float16"),
        ({"config": "config.json"}, TypeError, "config must be a dict, not str"),
        ({"weights": torch.nn.Identity()}, TypeError, r"weights must be a dict .*state_dict\(\)"),
    ],
)
def test_a_wrong_option_is_named(load, options, kind, message):
    with pytest.raises(kind, match=message):
        load(**{"config": CONFIG, "weights": WEIGHTS, **options})


def test_a_prefix_picks_one_module_of_a_whole_checkpoint(load):
    whole = {f"layers.{i}.attn.{name}": x * i for i in (2, 1) for name, x in WEIGHTS.items()}
    whole["layers.1.attn.rotary_emb.inv_freq"] = torch.ones(32)
    assert contents(load(CONFIG, whole, prefix="layers.1.attn.")) == contents(load(CONFIG, WEIGHTS))
    with pytest.raises(TypeError, match="prefix must be a str"):
        load(CONFIG, WEIGHTS, prefix=None)
    with pytest.raises(ValueError, match=r"pass prefix='layers\.2\.attn\.'"):
        load(CONFIG, whole)


def test_text_config_is_read_with_the_dtype_and_the_quantisation_beside_it(load):
    wide = {name: x.float() if x.dtype == torch.float16 else x for name, x in STORED.items()}
    outer = {"text_config": CONFIG, "hidden_size": 1, "quantization_config": FP8 | {"scale_fmt": "ue8m0"}}
    layer = load(outer | {"torch_dtype": "float16"}, wide)
    assert layer.shape.ue8m0 and contents(layer) == contents(load(CONFIG, STORED))
    assert load(outer, wide).absorb.dtype == load(outer, STORED, dtype=torch.bfloat16).absorb.dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "glm-4.7-flash"])
def test_tuning_a_model_covers_the_fp8_weights_of_each_rank(load, tmp_path, name):
    config = config_of(name, quantization_config=FP8)
    (tmp_path / "config.json").write_text(json.dumps(config))
    stored, tuned = quantized(checkpoint(config))[0], operation("fp8_block_gemm").keys_for(deploy(str(tmp_path), 4))
    held = {x.shape for rank in range(4) for x in load(config, stored, tp=4, rank=rank).buffers() if x.itemsize == 1}
    assert held == {(key["n"], key["k"]) for key in tuned}


def test_eps_is_the_configs_unless_it_is_given(load):
    usual, large = outputs(load(CONFIG, WEIGHTS)), outputs(load(CONFIG | {"rms_norm_eps": 1.0}, WEIGHTS))
    assert torch.equal(outputs(load(CONFIG | {"rms_norm_eps": 1.0}, WEIGHTS, eps=1e-6)), usual)
    assert error(large, usual) > 0.2
    with pytest.raises(ValueError, match=r"config\.rms_norm_eps is nan"):
        load(CONFIG | {"rms_norm_eps": float("nan")}, WEIGHTS)


@pytest.mark.parametrize("weights", [WEIGHTS, STORED])
def test_a_rank_holds_only_its_own_copies(load, weights):
    given = {x.untyped_storage().data_ptr() for x in weights.values()}
    for tensor in (*load(CONFIG, weights).buffers(), *load(CONFIG, weights, tp=2, rank=1).buffers()):
        assert tensor.untyped_storage().nbytes() == tensor.nbytes and tensor.data_ptr() not in given


@pytest.mark.parametrize("weights", [WEIGHTS, STORED])
def test_a_layer_can_be_copied_saved_and_loaded(kernels, load, weights):
    layer = load(CONFIG, weights)
    emptied = copy.deepcopy(layer).to("meta")
    assert {x.device.type for x in emptied.buffers()} == {"meta"}
    emptied.to_empty(device="cpu").load_state_dict(layer.state_dict())
    for other in (emptied, pickle.loads(pickle.dumps(layer))):
        assert type(other) is kernels.MLALayer and torch.equal(outputs(other), outputs(layer))


@pytest.mark.parametrize("weights", [WEIGHTS, STORED])
@pytest.mark.parametrize(
    "cast", [lambda m: m.bfloat16(), lambda m: m.float().to("cpu", torch.bfloat16), lambda m: m.type(torch.bfloat16)]
)
def test_a_cast_changes_only_the_16_bit_weights(load, weights, cast):
    layer = load(CONFIG, weights)
    before = contents(layer)
    cast(torch.nn.Sequential(layer))
    after = contents(layer)
    assert {name for name in before if before[name] != after[name]} == (
        {"absorb"} if weights is STORED else {"qkv_a", "q_b", "kv_b", "o"}
    )
    assert outputs(layer, torch.bfloat16).isfinite().all()


def test_a_layer_in_float32_says_how_to_go_back(load):
    with pytest.raises(TypeError, match=r"cast to torch.float32, .*\.bfloat16\(\)"):
        Server(requests_for(CONFIG, dtype=torch.float32)).step(load(CONFIG, WEIGHTS).float(), STEPS[0])
