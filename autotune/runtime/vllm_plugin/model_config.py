"""The model's config as the layer takes it, from the one that vLLM holds."""

from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig


def layer_config(engine: VllmConfig) -> dict[str, Any]:
    """A multi-token-prediction layer has the attention of the model that it drafts for."""
    model = engine.model_config
    config: dict[str, Any] = model.hf_text_config.to_dict()
    if not config.get("quantization_config"):
        config["quantization_config"] = model.hf_config.to_dict().get("quantization_config")
    if (rope := config.get("rope_parameters") or {}).get("rope_type") == "deepseek_yarn":  # vLLM renames it in place
        config["rope_parameters"] = rope | {"rope_type": "yarn"}
    return config


def keys_read_otherwise(config: dict[str, Any]) -> Iterator[str]:
    """The layer reads a config as transformers does. At these keys vLLM does not, so its cache holds other numbers."""
    rope = config.get("rope_parameters") or {}
    if not config.get("rope_interleave", True):
        yield "rope_interleave"
    if config.get("model_type") == "glm_moe_dsa" and not config.get("indexer_rope_interleave"):
        yield "indexer_rope_interleave"
    if rope.get("rope_type") != "yarn":
        return
    if rope.get("attention_factor") is not None:
        yield "attention_factor"
    if not rope.get("truncate", True):
        yield "truncate"
    has_both = rope.get("mscale") and rope.get("mscale_all_dim")
    if not has_both and (rope.get("mscale_all_dim") or rope.get("mscale", 1) != 1):
        yield "mscale"
    if config.get(key := "original_max_position_embeddings") not in (None, rope.get(key)):
        yield key
