"""Which models can be patched. Nothing here changes one."""

from typing import Any

import torch
import transformers

from ..runtime.layer.config import read_config
from ..runtime.layer.families import MLA_TYPES
from ..runtime.tensors import ACTIVATIONS
from .parts import INDEXER, has_indexer, parts_of

OLDEST, TOO_NEW = (5, 17), (6, 0)
FAMILIES = {
    "deepseek_v2": "DeepseekV2", "deepseek_v3": "DeepseekV3", "deepseek_v32": "DeepseekV32",
    "glm4_moe_lite": "Glm4MoeLite", "glm_moe_dsa": "GlmMoeDsa",
}  # fmt: skip
LAYER_NORM, INDEX_EPS = "torch.nn.modules.normalization.LayerNorm", 1e-6  # of an indexer's keys
PROJECTIONS = ("torch.nn.modules.linear.Linear", "transformers.integrations.finegrained_fp8.FP8Linear")
ROUNDING, LEAST = 2**-7, 1e-7  # a cast of the model rounds its frequencies to 16 bits


def _full_name(module: object) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def _stock_name(model_type: str, part: str) -> str:
    return f"transformers.models.{model_type}.modeling_{model_type}.{FAMILIES[model_type]}{part}"


def decoder_of(model: Any) -> Any:
    version = transformers.__version__
    if not OLDEST <= tuple(int(part) for part in version.split(".")[:2]) < TOO_NEW:
        raise ValueError(f"transformers {version} cannot be patched. Run `pip install 'transformers>=5.17,<6'`.")
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a model of transformers, not {type(model).__name__}. Unwrap it.")
    if _full_name(decoder := model.base_model) not in (_stock_name(model_type, "Model") for model_type in FAMILIES):
        raise ValueError(
            f"{_full_name(model)} cannot be patched. Load a DeepSeek-V2, V3 or V3.2, GLM-4.7-Flash or GLM-5 model "
            f"({', '.join(FAMILIES)}) with transformers' own code, not with trust_remote_code."
        )
    return decoder


def check_stock(decoder: Any) -> None:
    devices = {str(parameter.device) for parameter in decoder.parameters()}
    if len(devices) > 1 or decoder.device.type not in ("cpu", "cuda"):
        raise ValueError(f"the model is on {', '.join(sorted(devices))}. Load all of it on one CUDA GPU, or the CPU.")
    if (dtype := decoder.norm.weight.dtype) not in ACTIVATIONS:
        raise TypeError(f"the model is in {dtype}, which has no kernels. Load it with dtype=torch.bfloat16 or float16.")
    if "forward" in vars(decoder):
        raise ValueError("something has wrapped the decoder's forward, such as offloading. Patch the model first.")
    for index, block in enumerate(decoder.layers):
        _check_attention(block.self_attn, f"layers[{index}].self_attn", decoder.config.model_type)


def _check_attention(attention: torch.nn.Module, place: str, model_type: str) -> None:
    _check_module(attention, place, (_stock_name(model_type, "Attention"),))
    for name, part in parts_of(attention).items():
        check_part(part, f"{place}.{name}", model_type)


def check_part(part: torch.nn.Module, place: str, model_type: str, *also: type) -> None:
    """A norm, a projection or the indexer of an attention module. It may be of a stock class, or one of `also`."""
    _check_module(part, place, (_full_name(part),) if type(part) in also else _stock_classes(place, model_type))


def _stock_classes(place: str, model_type: str) -> tuple[str, ...]:
    if place.endswith(INDEXER):
        return (_stock_name(model_type, "Indexer"),)
    if "norm" in place:
        return (LAYER_NORM if INDEXER in place else _stock_name(model_type, "RMSNorm"),)
    return PROJECTIONS


def _check_module(module: torch.nn.Module, place: str, allowed: tuple[str, ...]) -> None:
    """Only its tensors reach the layer, so whatever else a module does would be lost."""
    if _full_name(module) not in allowed:
        raise ValueError(
            f"{place} is a {_full_name(module)}, which the layer cannot stand in for. "
            "Merge any adapter, and load attention in 16 bits or block fp8."
        )
    if any(type(parameter) is not torch.nn.Parameter for parameter in module.parameters(recurse=False)):
        raise ValueError(f"{place} has sharded or quantised tensors. Load the model with plain ones, on one device.")
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    if "forward" in vars(module) or not all(map(_only_records, hooks)):
        raise ValueError(f"{place} has a hook or a forward of its own, which the layer would not run. Remove it.")


def _only_records(hook: object) -> bool:
    """transformers leaves such hooks behind once a call has asked for hidden states or attentions."""
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def stock_norms(decoder: Any) -> list[Any]:
    """Those round attention and the MLPs, and the last, where nobody has replaced them."""
    inner = (norm for block in decoder.layers for norm in (block.input_layernorm, block.post_attention_layernorm))
    stock = _stock_name(decoder.config.model_type, "RMSNorm")
    return [norm for norm in (*inner, decoder.norm) if _full_name(norm) == stock and "forward" not in vars(norm)]


def check_same_numbers(decoder: Any, config: dict[str, Any]) -> None:
    """The stock modules worked theirs out when they were loaded, and the layer reads the config as it is now."""
    read, rotary = read_config(config), decoder.rotary_emb
    ours = torch.tensor([read.softmax_scale, read.rope.factor, *read.rope.frequencies])
    for block in decoder.layers:
        stock = torch.tensor([block.self_attn.scaling, rotary.attention_scaling, *rotary.inv_freq.tolist()])
        if stock.shape != ours.shape or not torch.allclose(stock, ours, rtol=ROUNDING, atol=LEAST):
            raise ValueError(
                "the model's softmax scale or RoPE is not what its config gives, so one was changed after loading. "
                "Pass the changed config to from_pretrained instead."
            )
    if read.sparse:
        _check_indexers(decoder, read.sparse.topk)


def _check_indexers(decoder: Any, topk: int) -> None:
    if not has_indexer(decoder.layers[0].self_attn):
        raise ValueError(
            "layers[0] is shared, but no layer before it picks keys. Make indexer_types start with 'full'."
        )
    for index, block in enumerate(decoder.layers):
        if not has_indexer(block.self_attn):
            continue
        place, indexer = f"layers[{index}].self_attn.indexer", block.self_attn.indexer
        if indexer.index_topk != topk:
            raise ValueError(
                f"{place} picks {indexer.index_topk} keys, but config.index_topk is {topk}, so one was changed after "
                "loading. Pass the changed config to from_pretrained instead."
            )
        if indexer.k_norm.eps != INDEX_EPS:
            raise ValueError(f"{place}.k_norm.eps is {indexer.k_norm.eps}, which has no kernel. Set it to {INDEX_EPS}.")


def layer_config(decoder: Any) -> dict[str, Any]:
    """config.json as the stock modules act on it."""
    config: dict[str, Any] = decoder.config.to_dict()
    if MLA_TYPES[decoder.config.model_type].always_interleaved:
        config["rope_interleave"] = True
    config.pop("indexer_rope_interleave", None)  # stock attention does not read it
    return config
