"""Refuses the keys of a config that bear on attention, and that nothing has read.

Each new model brings keys of its own, and engines add their spellings. So a key is judged by the words in its name.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from .settings import Settings

# These always mean attention.
ATTENTION = re.compile(
    r"att(n|ention)|rope|rotary|neox|yarn|mscale|alibi|window|sliding|sink|causal|bidirectional|indexer|qk|lora|llama_4"
    r"|(^|_)(ntk|logn)|temperature_tuning"
    r"|(^|_)(mla|gqa|mqa|swa|[dn]sa|sdsa|nope|kv|q|query|theta|cli|prefix_lm)(_|$)|^index_"
    r"|per_layer|layer_types|layers_block_type|block_configs|source_layer"
)
# These may too, unless the name also has another part of the model.
GENERAL = re.compile(
    r"scal(e|ing)|norm|cap(ping)?(_|$)|softmax|sparse|compress|mask|position|pos_emb|multiplier|overrides"
    r"|(^|_)(k|v|o|key|value|heads?|index|topk|latent|gat(e|ed|ing)|bias|clip|chunk|local|global|hybrid|mup)(_|$)"
)
OTHER_PARTS = re.compile(
    r"expert|rout|(^|_)(moe|mlp|ffn|feed_forward|swiglu|token|tokenizer|vocab|ngram|lm_head|loss|final|mamba)(_|$)"
)
# These have attention of their own, or names that are no keys.
APART = re.compile(
    r"^(vision|image|video|audio|vt|mm|projector|projection)_"
    r"|^((mtp_)?mlp_layer_types|auto_map|id2label|label2id|task_specific_params)$"
    r"|^(quantization_config|base_model_.*_plan)$"
)

# No value of these changes what attention gives in inference.
HARMLESS = (
    "attention_dropout", "output_attentions", "attn_implementation", "_attn_implementation",
    "_attn_implementation_autoset", "_attn_implementation_internal", "ignore_keys_at_rope_validation",
    "max_position_embeddings", "rms_norm_eps", "norm_topk_prob", "topk_group", "topk_method", "top_k", "ignore_index",
    "first_k_dense_replace", "use_unified_vision_chunk", "index_share_for_mtp_iteration",
    "use_flash_attn", "use_flash_attention", "use_flash_attention_2", "_flash_attn_2_enabled",
)  # fmt: skip
# The values at which other keys change nothing. For a key that is not here, that is null alone.
_OFF = (None, False)
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "use_mla": (True,),
    "use_index_cache": (True,),
    "partial_rotary_factor": (None, 1),
    "position_embedding_type": (None, "rope"),
    "pruned_heads": (None, {}),
    "per_layer_config": (None, {}),
    "cli_factor": (None, 1),
    **dict.fromkeys(("attention_bias", "add_cross_attention", "use_sliding_window"), _OFF),
    **dict.fromkeys(("mla_use_nope", "mla_use_output_gate", "mla_scale_q_lora", "mla_scale_kv_lora"), _OFF),
    **dict.fromkeys(("index_init_tokens", "index_local_tokens"), _OFF),
}


def require_understood(settings: Settings, known: Collection[str]) -> None:
    """Looks into any section that is not `known`, too."""
    for key, value in settings.given.items():
        name = str(key).lower()
        if key in known or key in HARMLESS or APART.search(name) or value in NEUTRAL.get(key, (None,)):
            continue
        if key in NEUTRAL or ATTENTION.search(name) or (GENERAL.search(name) and not OTHER_PARTS.search(name)):
            raise settings.unsupported(
                key, "tilefit would ignore it. Remove it only if the model's attention is the same without it."
            )
        if isinstance(value, Mapping) and not OTHER_PARTS.search(name):
            require_understood(settings.section(key), ())
