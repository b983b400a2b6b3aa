import json

import pytest

from autotune.errors import UserError
from autotune.ops import operations
from autotune.workloads.models import deploy
from tests.samples import OP

CONFIG = {
    "hidden_size": 4096, "num_attention_heads": 32, "q_lora_rank": 1024, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096},
}  # fmt: skip
QWEN = {
    "num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256, "indexer_n_heads": 4, "indexer_head_dim": 128,
    "indexer_compress_ratio": 4, "indexer_budget": 2048,
}  # fmt: skip


def write_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


@pytest.mark.parametrize(
    ("name", "n", "k"),
    [
        ("deepseek-v2-lite", 576, 2048), ("DeepSeek-V3", 2112, 7168), ("deepseek-v3.2", 2112, 7168),
        ("kimi-k2", 2112, 7168), ("glm-4.7-flash", 1344, 2048), ("glm-5", 2624, 6144),
    ],
)  # fmt: skip
def test_presets_give_their_projection(name, n, k):
    assert OP.keys_for(deploy(name, tp=4)) == [{"n": n, "k": k, "dtype": "bf16"}]


@pytest.mark.parametrize("config", [CONFIG, {"text_config": CONFIG}], ids=["plain", "multimodal"])
def test_a_config_is_read_from_its_file_or_its_folder(tmp_path, config):
    for name in (write_config(tmp_path, config), str(tmp_path)):
        assert OP.keys_for(deploy(name)) == [{"n": 1600, "k": 4096, "dtype": "bf16"}]


def test_a_dtype_beside_the_text_config_is_the_models(tmp_path):
    text = {key: value for key, value in CONFIG.items() if "dtype" not in key}
    assert deploy(write_config(tmp_path, {"dtype": "float16", "text_config": text})).dtype == "fp16"
    assert (
        deploy(write_config(tmp_path, {"dtype": "float16", "text_config": text | {"dtype": "bfloat16"}})).dtype
        == "bf16"
    )


def test_qwens_config_gives_the_preset_and_no_shape_of_mla(tmp_path):
    deployment = deploy(write_config(tmp_path, {"text_config": QWEN | {"hidden_size": 96, "indexer_kv_heads": 1}}))

    assert deployment == deploy("qwen4-exp")
    assert not any(op.keys_for(deployment) for op in operations(None) if "mla" in op.name or op is OP)


@pytest.mark.parametrize(("tp", "heads", "kv_heads"), [(1, 24, 2), (2, 12, 1), (8, 3, 1)])
def test_kv_heads_are_divided_and_then_copied(tp, heads, kv_heads):
    deployment = deploy("qwen4-exp", tp)
    assert (deployment.heads, deployment.kv_heads) == (heads, kv_heads)


def test_an_mla_configs_own_head_dim_and_kv_heads_are_left_out(tmp_path):
    model = deploy(write_config(tmp_path, CONFIG | {"head_dim": 0, "num_key_value_heads": 3}), tp=8).model
    assert (model.head_dim, model.num_key_value_heads) == (None, None)


@pytest.mark.parametrize(
    ("own", "asked", "served"),
    [
        ({"torch_dtype": "float16"}, None, "fp16"),
        ({"dtype": "float16"}, "torch.bfloat16", "bf16"),
        ({"dtype": "float32"}, None, "bf16"),
    ],
)
def test_the_dtype_is_the_one_asked_for_or_else_the_checkpoints(tmp_path, own, asked, served):
    assert deploy(write_config(tmp_path, CONFIG | own), dtype=asked).dtype == served


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"hidden_size": 4096}, "kv_lora_rank is missing, which is not supported. The kernels are for MLA models"),
        ([CONFIG], "config must be a dict, not list"),
        (CONFIG | {"hidden_size": "4096"}, "hidden_size is '4096'. Give a whole number"),
        (CONFIG | {"num_attention_heads": 0}, "num_attention_heads is 0. Give a whole number from 1"),
        (CONFIG | {"num_attention_heads": 20}, "--tp 8 does not divide the 20 heads .* 1, 2, 4, 5, 10, 20"),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, "config.hidden_size is missing"),
        (CONFIG | {"kv_lora_rank": 256}, "kv_lora_rank is 256, which is not supported"),
        (CONFIG | {"sliding_window": 16}, "sliding_window is 16, which is not supported"),
        (QWEN | {"indexer_sink_tokens": 4}, "indexer_sink_tokens is 4, which is not supported"),
        (QWEN | {"head_dim": 96}, "head_dim is 96, which is not supported"),
        (QWEN | {"indexer_head_dim": 512}, "indexer_head_dim is 512, which is not supported"),
        (QWEN | {"indexer_budget": None}, "config.indexer_budget is null"),
        (QWEN | {"head_dim": 0}, "head_dim is 0"),
        (QWEN | {"indexer_budget": 2050}, "indexer_compress_ratio is 4. It does not divide indexer_budget"),
        (QWEN | {"indexer_kv_heads": 2}, "indexer_kv_heads is 2"),
        (QWEN | {"num_key_value_heads": 5}, "num_key_value_heads is 5. It does not divide num_attention_heads"),
        (QWEN | {"num_key_value_heads": 3}, "24 heads and 3 KV heads .* 1, 3, 6, 12, 24"),
    ],
)
def test_an_unusable_config_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        deploy(write_config(tmp_path, config), tp=8)


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
INT4 = {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"targets": ["Linear"]}}}


@pytest.mark.parametrize(
    ("scheme", "weights"),
    [
        (FP8, "fp8"),
        (FP8 | {"modules_to_not_convert": ["self_attn"]}, "bf16"),
        (FP8 | {"ignored_layers": [".*self_attn.*"]}, "bf16"),
        (FP8 | {"modules_to_not_convert": ["model.layers.0", "self_attn.q_a_layernorm"]}, "fp8"),
        ({"quant_method": "w4afp8"}, "fp8"),
        (INT4 | {"ignore": ["re:.*self_attn.*"]}, "bf16"),
        (INT4 | {"config_groups": {"group_0": {"targets": ["re:.*experts.*"]}}}, "bf16"),
        ({"quant_method": "modelopt", "quantized_layers": {"model.layers.1.mlp.experts": {}}}, "bf16"),
        ({"quant_method": "quark", "exclude": ["*self_attn*"]}, "bf16"),
        ({"quant_method": "gptq", "dynamic": {"-:.*attn.*": {}}}, "bf16"),
        (INT4 | {"ignore": [f"model.layers.{index}.*" for index in range(10)]}, "quant_method is .* not supported"),
        (INT4 | {"ignore": ["re:.*self_attn.(q|kv)_.*"]}, "quant_method is .* not supported"),
        ({"quant_method": "fp8"}, "weight_block_size is missing, which is not supported"),
        ({"quant_method": "gptq", "modules_in_block_to_quantize": [["mlp.up_proj"], ["mlp.down_proj"]]}, "bf16"),
        ({"quant_method": "gptq", "modules_in_block_to_quantize": [["self_attn.o_proj"]]}, "'gptq', which is not"),
        ({"quant_method": "auto-round", "extra_config": {".*self_attn.*": {"bits": 16}}}, "bf16"),
        ({"quant_method": "auto-round", "extra_config": {".*self_attn.*": {"bits": 8}}}, "'auto-round', which is not"),
        (INT4 | {"config_groups": {"W4A16": ["Linear"]}, "ignore": ["re:.*self_attn.*"]}, "bf16"),
        ({"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {"num_bits": 8}}, "bf16"),
        (FP8 | {"kv_cache_scheme": {"num_bits": 8}}, "fp8"),
        (INT4 | {"ignore": ["re:("]}, "names modules by a broken expression"),
        (INT4 | {"ignore": "self_attn"}, "ignore is 'self_attn'. Give a list"),
    ],
)
def test_the_weights_are_those_of_attention(tmp_path, scheme, weights):
    name = write_config(tmp_path, CONFIG | {"num_hidden_layers": 11, "quantization_config": scheme})
    if weights in ("fp8", "bf16"):
        assert deploy(name).fp8_weights == (weights == "fp8")
    else:
        with pytest.raises(UserError, match=weights):
            deploy(name)
    assert [deploy(name, weights=asked).fp8_weights for asked in ("fp8", "bf16")] == [True, False]


def test_a_scheme_beside_the_config_counts(tmp_path):
    name, scheme = write_config(tmp_path, CONFIG), {"quant_algo": "NVFP4", "exclude_modules": ["*self_attn.*q*"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    with pytest.raises(UserError, match=r"hf_quant_config\.quantization\.quant_method is 'modelopt', which is not sup"):
        deploy(name)


def test_tune_takes_unquantised_attention_as_16_bit(cli, tmp_path):
    name = write_config(tmp_path, CONFIG | {"quantization_config": FP8 | {"modules_to_not_convert": ["self_attn"]}})
    rows = cli("tune", "--model", name, "--tp", 8, "--quick", "--dry-run", "--json").json()
    assert "fp8_block_gemm" not in {row["op"] for row in rows}
    assert {row["shape"]["weights"] for row in rows if row["op"] == "layer_step"} == {"bf16"}


@pytest.mark.parametrize(
    "changes", [{"model_type": "mistral4"}, {"v_head_dim": 64}, {"quantization_config": {"quant_method": "awq"}}]
)
def test_emit_refuses_a_model_that_its_package_could_not_serve(cli, tmp_path, changes):
    outcome = cli("emit", "--model", write_config(tmp_path, CONFIG | changes), "--out", tmp_path / "package")
    assert outcome.status == 2 and "not supported" in outcome.stderr and not (tmp_path / "package").exists()
