"""What the layer needs of config.json, and what it refuses there."""

from typing import NamedTuple

import torch

from ..cache.layout import GROUP, INDEX_WIDTH, LATENT, ROPE
from ..mla_prefill.signature import VALUE_WIDTHS
from .rope import Rope, read_rope
from .settings import Settings

EPS = 1e-6


class Sparse(NamedTuple):
    topk: int
    heads: int  # of the indexer
    interleaved: bool  # the indexer's RoPE
    may_share: bool  # some layers have no indexer, and take the last selection


class Config(NamedTuple):
    hidden: int
    heads: int  # of all ranks
    q_rank: int  # 0 where q_proj makes the queries in one step
    nope: int
    value: int
    rope: Rope
    interleaved: bool
    eps: float
    ue8m0: bool
    dtype: torch.dtype
    sparse: Sparse | None

    @property
    def softmax_scale(self) -> float:
        return float(self.rope.softmax_factor * (self.nope + ROPE) ** -0.5)


def read_config(given: object) -> Config:
    outer = Settings(given, "config")
    config = outer.section("text_config") if outer.values.get("text_config") else outer
    for key, width in (("kv_lora_rank", LATENT), ("qk_rope_head_dim", ROPE)):
        config.choice(key, [width], f"The layer is for MLA models in which it is {width}. Give such a model's config.")
    config.choice("attention_bias", [False], "The layer's projections have no bias. Give a model with none.", False)
    nope, value = config.size("qk_nope_head_dim"), config.size("v_head_dim")
    if VALUE_WIDTHS.get(nope + ROPE) != value:
        served = " or ".join(f"{width - ROPE} with {v}" for width, v in VALUE_WIDTHS.items())
        raise config.error("qk_nope_head_dim", f"With a v_head_dim of {value}, prefill has no kernel. Give {served}.")
    if "q_lora_rank" not in config.given:
        raise config.error("q_lora_rank", "Give it, or null for a model with q_proj.")
    dtypes = (str(one.values[key]) for one in (config, outer) for key in ("dtype", "torch_dtype") if key in one)
    return Config(
        hidden=config.size("hidden_size"),
        heads=config.size("num_attention_heads"),
        q_rank=config.size("q_lora_rank", step=8) if "q_lora_rank" in config else 0,
        nope=nope,
        value=value,
        rope=read_rope(config),
        interleaved=config.flag("rope_interleave", True),
        eps=config.number("rms_norm_eps", EPS),
        ue8m0=_has_ue8m0((config if "quantization_config" in config else outer).section("quantization_config")),
        dtype=torch.float16 if next(dtypes, "").removeprefix("torch.") == "float16" else torch.bfloat16,
        sparse=_read_sparse(config) if config.values.get("index_topk") else None,
    )


def _read_sparse(config: Settings) -> Sparse:
    config.choice("index_head_dim", [INDEX_WIDTH], f"The indexer's kernels need {INDEX_WIDTH}.", INDEX_WIDTH)
    if "q_lora_rank" not in config:
        raise config.error("q_lora_rank", "The indexer's queries come from that latent. Give its size.")
    # With neither model's name, its heads tell: only GLM has values of 256.
    is_glm = {"glm_moe_dsa": True, "deepseek_v32": False}.get(
        str(config.values.get("model_type")), config.size("v_head_dim") == 256
    )
    kinds = config.values.get("indexer_types", config.values.get("index_topk_pattern"))
    if not isinstance(kinds, str | list | tuple | None):
        key = "indexer_types" if "indexer_types" in config else "index_topk_pattern"
        raise config.error(key, "Give a list with 'full' or 'shared' for each layer.")
    may_share = (
        config.number("index_topk_freq", 1, above=-1) > 1 if kinds is None else "shared" in kinds or "S" in kinds
    )
    interleaved = config.flag("indexer_rope_interleave", is_glm)
    return Sparse(config.size("index_topk"), config.size("index_n_heads"), interleaved, may_share)


def _has_ue8m0(scheme: Settings) -> bool:
    if not scheme.values:
        return False
    fix = "The layer takes 16-bit weights, or {}. Dequantise this module's, and leave quantization_config out.".format
    scheme.choice("quant_method", ["fp8"], fix("'fp8' ones"))
    scheme.choice("fmt", ["e4m3"], fix("'e4m3' ones"), "e4m3")
    scheme.choice("weight_block_size", [[GROUP, GROUP], (GROUP, GROUP)], fix(f"fp8 in blocks of {[GROUP, GROUP]}"))
    scheme.choice("activation_scheme", ["dynamic"], fix("fp8 with 'dynamic' activations"), "dynamic")
    return bool(scheme.choice("scale_fmt", ["float", "ue8m0"], fix("'float' or 'ue8m0' scales"), "float") == "ue8m0")
