"""Each MLA or sparse model that transformers or aiconfigurator knows gives transformers' outputs, or is refused.

They are found by their keys, so one that a new release brings is tested too.
"""

import json
import re
from importlib.resources import files

import pytest
import torch

from autotune.errors import UserError
from autotune.runtime.layer.config import read_config
from autotune.workloads.models import read_model
from tests.layer import test_sparse_transformers as sparse
from tests.layer import test_transformers as dense
from tests.layer.models import checkpoint
from tests.layer.serving import FP16_ERROR, Server, error, requests_for
from tests.layer.sparse_serving import TOP_K, SparseServer, shared_share

transformers = pytest.importorskip("transformers")
auto = pytest.importorskip("transformers.models.auto.configuration_auto")

MARKS = r"(q|kv)_lora_rank|index_topk\w*|index_n_heads|indexer_\w+|sparse_attention_config"
SOURCE_MARKS = re.compile(rf"{MARKS}|deepseek_v\d")
STEPS = [(60,), (1,)]
QWEN_SIZES = {
    "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 512,
    "indexer_compress_ratio": 4,
}  # fmt: skip
# These may not take refusal as the easy way out.
SERVED = re.compile(
    r"deepseek_v(2|3|32)$|kimi_k25|glm4_moe_lite|glm_moe_dsa|axk1|youtu|.*--(DeepSeek-(V3|R1)|Kimi-K2|GLM-5)"
)


def known_configs():
    """Only the config classes whose source has a mark, or names DeepSeek's as its text model, are imported."""
    found = {}
    for model_type in auto.CONFIG_MAPPING_NAMES:
        name = auto.model_type_to_module_name(model_type)
        source = files("transformers.models") / name / f"configuration_{name}.py"
        if source.is_file() and SOURCE_MARKS.search(source.read_text()):
            found[model_type] = transformers.CONFIG_MAPPING[model_type]().to_json_string(use_diff=False)
    for path in (files(pytest.importorskip("aiconfigurator_core")) / "model_configs").iterdir():
        if path.name.endswith("_config.json") and "hf_quant" not in path.name:
            found[path.name.removesuffix("_config.json")] = path.read_text()
    marked = {name for name, text in found.items() if re.search(rf'"({MARKS})":', text)}
    return {name: json.loads(found[name]) for name in sorted(marked)}


CONFIGS = known_configs()


def test_the_search_finds_each_kind():
    assert {"deepseek_v3", "longcat_flash", "kimi_k25", "qwen4_exp", "minimax_m3_vl", "deepseek_v4"} <= CONFIGS.keys()
    assert {"moonshotai--Kimi-K2.5", "zai-org--GLM-5.2-FP8", "MiniMaxAI--MiniMax-M3"} <= CONFIGS.keys()


def with_text(config, changes):
    return config | ({"text_config": config["text_config"] | changes} if "text_config" in config else changes)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_model_matches_transformers_or_is_not_supported(kernels, tmp_path, name):
    config, load = CONFIGS[name], kernels.MLALayer.from_state_dict
    is_qwen = "indexer_budget" in config.get("text_config", config)  # its class leaves the indexer's sizes to be given
    (tmp_path / "config.json").write_text(json.dumps(with_text(config, QWEN_SIZES) if is_qwen else config))
    try:
        read = read_config(config)
    except ValueError:
        assert not SERVED.match(name)
        with pytest.raises(ValueError, match="not supported"):
            load(config, {})
        if is_qwen:  # tests/ops/qsa compares its functions with transformers
            assert read_model(str(tmp_path)).indexer_budget == QWEN_SIZES["indexer_budget"]
        else:
            with pytest.raises(UserError, match="not supported"):
                read_model(str(tmp_path))
        return

    tuned, text = read_model(str(tmp_path)), config.get("text_config", config)
    assert (tuned.hidden_size, tuned.index_topk) == (text["hidden_size"], text.get("index_topk"))
    assert tuned.has_fp8_weights == (config.get("quantization_config", {}).get("quant_method") == "fp8")

    sizes = {"hidden_size": 192, "num_attention_heads": 2, "q_lora_rank": text["q_lora_rank"] and 128}
    sizes |= {"index_n_heads": 8, "index_topk": TOP_K} if read.sparse else {}
    config, text = with_text(config, sizes), text | sizes
    weights, requests = checkpoint(text), requests_for(text, STEPS)
    torch.testing.assert_close(torch.tensor(read.rope.frequencies), dense.modules(text)[1].inv_freq, rtol=1e-6, atol=0)
    if not read.sparse:
        ours = Server(requests).serve(load(config, weights), STEPS)
        assert error(ours, dense.oracle(text, weights, requests)) < FP16_ERROR
        return

    ours = (first := SparseServer(requests)).serve(load(config, weights, layer_idx=0), STEPS)
    theirs, picks = sparse.oracle(text, weights, requests, first.picks)
    assert shared_share(first.picks, picks, TOP_K) > sparse.LEAST_SHARED and error(ours, theirs) < FP16_ERROR
    roles = getattr(dense.stock_config(text), "indexer_types", ["full"] * text["num_hidden_layers"])
    assert [read.sharing.is_shared(index) for index in range(len(roles))] == [role == "shared" for role in roles]
