import json

import pytest

from autotune.errors import UserError
from autotune.workloads.models import deploy
from tests.samples import OP

CONFIG = {
    "hidden_size": 4096, "num_attention_heads": 32, "q_lora_rank": 1024, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
    "rope_scaling": {"type": "yarn"},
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
        ({"hidden_size": 4096}, "not an MLA model"),
        ([CONFIG], "expected keys with values"),
        (CONFIG | {"hidden_size": "4096"}, "hidden_size: expected a whole number, but found '4096'"),
        (CONFIG | {"num_attention_heads": 0}, "num_attention_heads is 0. Give a size from 1"),
        (CONFIG | {"num_attention_heads": 20}, "--tp 8 does not divide the 20 heads .* 1, 2, 4, 5, 10, 20"),
    ],
)
def test_an_unusable_config_is_refused(tmp_path, config, message):
    with pytest.raises(UserError, match=message):
        deploy(write_config(tmp_path, config), tp=8)
