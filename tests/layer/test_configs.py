"""A key of a config is applied, or passes because it changes nothing, or is refused by name."""

import subprocess
import sys

import pytest
import torch

from tests.layer.models import FP8, checkpoint, yarn
from tests.layer.sparse_serving import sparse_config, without_indexer
from tests.layer.test_loading import CONFIG, STORED, WEIGHTS, contents
from tests.layer.test_loading import load as load

SPARSE = sparse_config("glm-5", num_hidden_layers=8)
INDEXED = checkpoint(SPARSE)


def test_reading_a_model_needs_no_torch():
    code = "import sys, autotune.workloads.models as m; m.deploy('glm-5'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


# As models and engines spell them, and a few that none has yet.
IGNORED = {
    "mla_scale_q_lora": True, "mla_scale_kv_lora": True, "mla_use_nope": True, "mla_use_output_gate": True,
    "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8}, "use_mla": False,
    "sliding_window": 16, "sliding_window_size": 16, "attention_chunk_size": 64, "swa_rope_theta": 1e4,
    "layer_types": ["sliding_attention"], "mtp_layer_types": ["sliding_attention"], "no_rope_layers": [0],
    "is_causal": None, "use_bidirectional_attention": True, "is_neox_style": False, "rotary_dim": 32,
    "attn_logit_softcapping": 30.0, "query_pre_attn_scalar": 256, "softmax_scale": 0.1, "use_qk_norm": False,
    "use_gemma_norm": True, "learnable_sink": True, "gating_type": "headwise", "kv_sharing_modes": ["reuse"],
    "index_init_tokens": 4, "index_local_tokens": 8, "index_kpool": 4, "indexer_norm_type": "rms", "cli_factor": 2,
    "dsa_config": {}, "per_layer_config": {"1": {}}, "pruned_heads": {"0": [1]}, "position_embedding_type": "alibi",
    "moe_attention_heads": 2, "useRoPE": False, "head_temperature": 2.0, "use_dynamic_ntk": True, "use_logn": True,
    "temperature_tuning": True,
}  # fmt: skip


@pytest.mark.parametrize("key", IGNORED)
def test_a_key_that_the_layer_would_ignore_is_refused_wherever_it_stands(load, key):
    keys = {key: IGNORED[key]}
    places = {
        "config": CONFIG | keys,
        "config.text_config": {"text_config": CONFIG | keys},
        "config.eagle_config": CONFIG | {"eagle_config": keys},
    }
    for place, config in (*places.items(), ("config", {"text_config": CONFIG} | keys), ("config", SPARSE | keys)):
        with pytest.raises(ValueError, match=rf"^{place}\.{key} is .*, which is not supported"):
            load(config, WEIGHTS)


@pytest.mark.parametrize(
    ("config", "found"),
    [
        (CONFIG | {"model_type": "longcat_flash"}, "model_type is 'longcat_flash'"),
        (CONFIG | {"model_type": None, "architectures": ["LongcatFlashForCausalLM"]}, "architectures is"),
        ({"model_type": "kimi_k3", "text_config": CONFIG}, "model_type is 'kimi_k3'"),
        ({"text_config": CONFIG, "rope_scaling": yarn(2)}, "rope_scaling is"),
        (CONFIG | {"model_type": "deepseek_v2", "rope_interleave": False}, "rope_interleave is False"),
        (CONFIG | {"layer_types": ["deepseek_sparse_attention"]}, "layer_types is"),
        (CONFIG | {"rope_scaling": yarn(36) | {"apply_yarn_scaling": False}}, "rope_scaling.apply_yarn_scaling is"),
        (CONFIG | {"rope_scaling": yarn(36) | {"apply_scale": False}}, "rope_scaling.apply_scale is"),
        (CONFIG | {"rope_scaling": yarn(36) | {"attn_factor": 0.8}}, "rope_scaling.attn_factor is"),
        (CONFIG | {"rope_scaling": {"type": "default", "mrope_section": [16, 16]}}, "rope_scaling.mrope_section is"),
        (CONFIG | {"rope_scaling": {"full_attention": yarn(4)}}, "rope_scaling.full_attention is"),
    ],
)
def test_another_model_or_rope_is_not_supported(load, config, found):
    with pytest.raises(ValueError, match=rf"^config\.{found}.*, which is not supported"):
        load(config, WEIGHTS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_theta": 1e6}}, "rope_parameters.rope_theta is 1000000.0. rope_scaling replaces"),
        ({"rope_scaling": yarn(4) | {"rope_type": "default"}}, "type is 'yarn'. Make it agree with rope_type"),
        ({"rope_theta": None}, "rope_theta is null"),
    ],
)
def test_a_rope_that_could_be_read_in_two_ways_is_refused(load, changes, message):
    with pytest.raises(ValueError, match=message):
        load(CONFIG | changes, WEIGHTS)


def test_keys_that_change_nothing_pass(load):
    keys = {
        "model_type": None, "sliding_window": None, "mla_use_nope": False, "is_causal": True, "attention_dropout": 0.1,
        "layer_types": ["full_attention"], "rope_scaling": yarn(40) | {"apply_yarn_scaling": True, "new": None},
        "moe_router_scaling_factor": 2.5, "use_expert_bias": True, "image_token_index": 9, "unsloth_fixed": True,
        "vision_config": {"num_attention_heads": 4, "rope_theta": 100}, "id2label": {0: "attention"},
        "base_model_tp_plan": {"layers.*.self_attn.q_b_proj": "colwise"}, "use_flash_attn": True,
    }  # fmt: skip
    layer, plain = load({"text_config": CONFIG | keys, "rope_theta": 1e4}, WEIGHTS), load(CONFIG, WEIGHTS)
    assert (layer.shape, contents(layer)) == (plain.shape, contents(plain))


@pytest.mark.parametrize(
    ("scheme", "weights"),
    [
        ({"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["re:.*self_attn.*"]}, WEIGHTS),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, WEIGHTS | {"k_proj.k_scale": torch.ones(())}),
        (FP8 | {"weight_block_size": None}, WEIGHTS),
        ({"quant_method": "w4afp8"}, STORED),
    ],
)
def test_the_tensors_say_how_attention_is_stored(load, scheme, weights):
    plain = load(CONFIG, STORED if weights is STORED else WEIGHTS)
    assert contents(load(CONFIG | {"quantization_config": scheme}, weights)) == contents(plain)


@pytest.mark.parametrize("part", ["qweight", "weight_packed", "weight_scale"])
def test_attention_in_another_quantisation_is_not_supported(load, part):
    packed = {"o_proj.weight": torch.zeros(192, 128).byte(), f"o_proj.{part}": torch.zeros(1)}
    with pytest.raises(ValueError, match=rf"'o_proj.{part}'\] is of a quantisation that is not supported"):
        load(CONFIG, WEIGHTS | packed)


@pytest.mark.parametrize(
    ("keys", "roles"),
    [
        ({}, "FFFFFFFFF"),
        ({"indexer_types": ["full", "full", "shared", "full"] * 2, "index_topk_freq": 2}, "FFSFFFSFF"),
        ({"index_topk_pattern": "FSSSFSSS", "indexer_types": None}, "FSSSFSSSF"),
        ({"index_topk_freq": 2}, "FFSFSFSFF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSSFSF"),
    ],
)
def test_a_sparse_layers_role_follows_the_config_and_other_tensors_are_an_error(load, keys, roles):
    """The ninth is a draft layer."""
    config, tensors = SPARSE | keys, {"F": INDEXED, "S": without_indexer(INDEXED)}
    for index, role in enumerate(roles):
        prefix, other = f"model.layers.{index}.self_attn.", tensors["S" if role == "F" else "F"]
        layer = load(config, {prefix + name: x for name, x in tensors[role].items()}, prefix=prefix)
        assert layer.has_indexer == (role == "F")
        message = r"'indexer.wq_b.weight'\] is missing" if role == "F" else "the config makes it a shared layer"
        with pytest.raises(ValueError, match=message):
            load(config, other, layer_idx=index)


def test_layer_idx_overrules_the_prefix(load):
    weights = {f"layers.1.{name}": x for name, x in INDEXED.items()}
    assert load(SPARSE | {"index_topk_pattern": "FS" * 4}, weights, prefix="layers.1.", layer_idx=2).has_indexer
