"""What vLLM gets for the name TILEFIT_MLA: our backend, or else the one that it would have picked."""

from typing import Any, ClassVar

from vllm.config import VllmConfig, get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.selector import AttentionSelectorConfig

from . import NAME, adoption, package
from .backend import DenseBackend, SparseBackend
from .refusals import refusal

logger = init_logger("vllm.tilefit")


def _is_a_drafts(engine: VllmConfig) -> bool:
    """A separate draft model shares the server's attention_config, so a refusal there would count for both."""
    draft = engine.speculative_config
    return bool(draft and engine.model_config is not draft.target_model_config)


class Choice:
    """vLLM validates a backend for a layer, and then asks for the name of the class to import."""

    _chosen: ClassVar[tuple[str, str]]

    @classmethod
    def validate_configuration(cls, *, device_capability: Any, **layer: Any) -> list[str]:
        engine, ours = get_current_vllm_config(), SparseBackend if layer["use_sparse"] else DenseBackend
        reason = None if _is_a_drafts(engine) and not layer["use_mla"] else refusal(engine)
        if not reason and layer["use_mla"]:  # any other layer is a draft model's
            reason = ", ".join(ours.validate_configuration(device_capability=device_capability, **layer))
            if not reason:
                logger.info_once("%s serves attention with %s %s.", NAME, package.__name__, package.__version__)
                adoption.watch()
                cls._chosen = ours.full_cls_name()
                return []
        if reason:
            logger.warning_once("%s keeps vLLM's own attention: %s", NAME, reason)
            engine.attention_config.backend = None  # for the other layers, and for the key of vLLM's compile cache
        heads = engine.model_config.get_num_attention_heads(engine.parallel_config)
        path = current_platform.get_attn_backend_cls(None, AttentionSelectorConfig(**layer), num_heads=heads)
        module, _, name = path.rpartition(".")
        cls._chosen = module, name
        return []

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._chosen
