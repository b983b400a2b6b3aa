"""The engines that the plug-in does not serve. Each reason is one line, with the fix where there is one."""

import functools
import os
from collections.abc import Iterator

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.plugins import DEFAULT_PLUGINS_GROUP, plugins_to_load

from . import package
from .model_config import keys_read_otherwise, layer_config

INSIST = "TILEFIT_UNTUNED"
ATTENTION_MODULES = (
    "self_attn", "q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "fused_qkv_a_proj", "kv_b_proj", "o_proj",
    "indexer", "wq_b", "wk", "weights_proj", "wk_weights_proj",
)  # fmt: skip


def refusal(engine: VllmConfig) -> str | None:
    """None if it can be served. What a backend's own flags tell vLLM, such as a cache's dtype, is not repeated here."""
    reasons = (reason for check in (_packages, _model, _features, _card) for reason in check(engine))
    return next(reasons, None)


@functools.cache
def _installed() -> list[str]:
    """The packages that offer the backend. Each layer asks, and vLLM would read every distribution's metadata again."""
    offers = (one for one in plugins_to_load(DEFAULT_PLUGINS_GROUP) if one.module.endswith(".runtime.vllm_plugin"))
    return sorted({one.name for one in offers})


def _packages(_: VllmConfig) -> Iterator[str]:
    if len(names := _installed()) > 1:
        yield f"the packages {' and '.join(names)} all offer it. Name one in VLLM_PLUGINS."


def _model(engine: VllmConfig) -> Iterator[str]:
    config = layer_config(engine)
    try:
        package.MLALayer.check_config(config)
    except (TypeError, ValueError, package.NotTunedError) as error:
        yield str(error)
    for key in keys_read_otherwise(config):
        yield f"vLLM and transformers read this config's {key} differently, so the caches would differ."
    if not engine.model_config.use_mla:
        yield "vLLM does not run this model with MLA. Unset VLLM_MLA_DISABLE."
    if engine.quant_config and not config["quantization_config"]:
        yield "quantisation that config.json does not describe is not supported. Use a 16-bit or block-fp8 checkpoint."


def _features(engine: VllmConfig) -> Iterator[str]:
    parallel, lora, draft = engine.parallel_config, engine.lora_config, engine.speculative_config
    if lora and any({*name.split(".")} & {*ATTENTION_MODULES} for name in lora.target_modules or ATTENTION_MODULES):
        yield "LoRA on attention is not supported. Give --lora-target-modules without attention's."
    has_own_model = draft and draft.method != "mtp" and draft.draft_model_config not in (None, engine.model_config)
    if has_own_model and draft.draft_model_config.use_mla:
        yield f"a draft model with MLA is supported with the method mtp, and not {draft.method}."
    offload = engine.offload_config
    features = {
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "splitting a step into micro-batches": parallel.use_ubatching,
        "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "--kv-cache-dtype-skip-layers": engine.cache_config.kv_cache_dtype_skip_layers,
        f"an indexer_kv_dtype of {engine.attention_config.indexer_kv_dtype}": (
            engine.attention_config.indexer_kv_dtype not in ("auto", "fp8")
        ),
        "VLLM_BATCH_INVARIANT": envs.VLLM_BATCH_INVARIANT,
    }
    yield from (f"{feature} is not supported." for feature, is_on in features.items() if is_on)


def _card(engine: VllmConfig) -> Iterator[str]:
    device = engine.device_config.device
    needed = "sparse_mla" if layer_config(engine).get("index_topk") else "mla_decode"
    if torch.version.hip:
        yield "it needs an NVIDIA GPU."
    if os.environ.get(INSIST, "0") in ("", "0") and needed not in package.tuned_operations(device):
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        yield (
            f"{package.__name__} has no measured rows of {needed} for {card}. "
            f"Run `tilefit tune` there and emit again, or set {INSIST}=1 for untuned kernels."
        )
