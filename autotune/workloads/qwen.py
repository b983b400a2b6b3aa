"""The sizes of Qwen's sparse attention, from its config.json."""

from ..runtime.layer import rope
from ..runtime.layer.families import ModelConfig
from ..runtime.ops._qsa import MAX_HEAD_DIM
from ..runtime.ops.sparse_gqa import HEAD_DIMS

SIZE_KEYS = (
    "num_attention_heads", "num_key_value_heads", "head_dim",
    "indexer_n_heads", "indexer_head_dim", "indexer_compress_ratio", "indexer_budget",
)  # fmt: skip
# The caller of Qwen's functions makes the projections, the angles and the gate, and runs the linear layers.
CALLERS_KEYS = (
    *rope.KEYS, "partial_rotary_factor", "attention_bias", "attn_output_gate", "output_gate_type",
    "layer_types", "mtp_layer_types", "full_attention_interval", "mtp",
    "linear_key_head_dim", "linear_value_head_dim", "linear_num_key_heads", "linear_num_value_heads",
)  # fmt: skip


def read_sizes(model: ModelConfig) -> dict[str, int]:
    config = model.text
    model.require_understood((*SIZE_KEYS, *CALLERS_KEYS, "indexer_kv_heads"))
    sizes = {key: config.size(key) for key in SIZE_KEYS}
    config.choice("indexer_kv_heads", [1], "The indexer's heads share one key.", 1)
    config.choice("head_dim", HEAD_DIMS, f"The kernels take {', '.join(map(str, HEAD_DIMS))}.")
    config.choice("indexer_head_dim", range(MAX_HEAD_DIM + 1), f"The kernels take up to {MAX_HEAD_DIM}.")
    for whole, part in (("num_attention_heads", "num_key_value_heads"), ("indexer_budget", "indexer_compress_ratio")):
        if sizes[whole] % sizes[part]:
            raise config.error(part, f"It does not divide {whole}. Correct one of them.")
    return sizes
