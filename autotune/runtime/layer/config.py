"""An MLA model's attention, from its config.json. The layer, `tune` and `patch_transformers` all read it here.

A key that bears on attention is applied, or else refused by name. Nothing that this imports needs torch.
"""

from typing import NamedTuple

from ..formats import INDEX, MLA
from ..ops.mla_prefill import VALUE_WIDTHS
from . import rope, sharing
from .families import MLA_TYPES, Family, ModelConfig
from .settings import Settings

EPS = 1e-6
SIZE_KEYS = (
    "hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank",
    "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim",
)  # fmt: skip
DERIVED_KEYS = ("head_dim", "qk_head_dim", "num_key_value_heads")  # the sizes above overrule them
INDEX_KEYS = ("index_topk", "index_n_heads", "index_head_dim", "indexer_rope_interleave", *sharing.KEYS)
LAYER_KEYS = ("layer_types", "mtp_layer_types")
DENSE_LAYERS, SPARSE_LAYERS = {"full_attention", "attention"}, {"deepseek_sparse_attention", "indexed_attention"}


class Sparse(NamedTuple):
    topk: int
    heads: int  # of the indexer
    interleaved: bool  # the indexer's RoPE
    may_share: bool  # some layers have no indexer, and take the last selection
    hadamard: bool = True  # the indexer's queries and keys are mixed before they are rounded


class Config(NamedTuple):
    hidden: int
    heads: int  # of all ranks
    q_rank: int  # 0 where q_proj makes the queries in one step
    nope: int
    value: int
    rope: rope.Rope
    interleaved: bool
    eps: float  # of the two latent norms, as engines have it
    quantization: Settings
    dtype: str
    sparse: Sparse | None
    sharing: sharing.Sharing

    @property
    def softmax_scale(self) -> float:
        return float(self.rope.softmax_factor * (self.nope + MLA.rope) ** -0.5)

    @property
    def ue8m0(self) -> bool:
        return bool(self.quantization.values.get("scale_fmt") == "ue8m0")

    @property
    def projections(self) -> tuple[str, ...]:
        """By their names in a checkpoint."""
        return *(("q_a_proj", "q_b_proj") if self.q_rank else ("q_proj",)), "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"


def read_config(given: object) -> Config:
    model = ModelConfig(given)
    config = model.text
    if model.is_qwen:
        raise config.unsupported(
            "model_type" if model.model_type else "indexer_budget",
            "The layer is for MLA models. For Qwen's attention, call qsa_select and sparse_gqa.",
        )
    for key, width in (("kv_lora_rank", MLA.latent), ("qk_rope_head_dim", MLA.rope)):
        config.choice(key, [width], f"The kernels are for MLA models in which it is {width}.")
    model.require_understood((*SIZE_KEYS, *DERIVED_KEYS, *INDEX_KEYS, *LAYER_KEYS, *rope.KEYS, "rope_interleave"))
    family = MLA_TYPES[model.model_type or "deepseek_v3"]
    nope, value = config.size("qk_nope_head_dim", family.nope), config.size("v_head_dim", family.value)
    if VALUE_WIDTHS.get(nope + MLA.rope) != value:
        served = " or ".join(f"{width - MLA.rope} with {v}" for width, v in VALUE_WIDTHS.items())
        raise config.unsupported("qk_nope_head_dim", f"With a v_head_dim of {value} it has no kernel. Give {served}.")
    is_sparse = bool(config.values.get("index_topk")) or family.index_interleaved is not None
    for key in LAYER_KEYS:
        if others := set(config.names(key)) - DENSE_LAYERS - (SPARSE_LAYERS if is_sparse else set()):
            raise config.unsupported(key, f"For this model, the layer has no {min(others)}.")
    roles = sharing.read_sharing(config)
    return Config(
        hidden=config.size("hidden_size"),
        heads=config.size("num_attention_heads"),
        q_rank=_q_rank(config),
        nope=nope,
        value=value,
        rope=rope.read_rope(config),
        interleaved=_pairing(model, "rope_interleave", family.always_interleaved or None),
        eps=config.number("rms_norm_eps", EPS),
        quantization=model.quantization,
        dtype=model.dtype,
        sparse=_read_sparse(model, family, roles.is_used) if is_sparse else None,
        sharing=roles,
    )


def _q_rank(config: Settings) -> int:
    if "q_lora_rank" not in config.given:
        raise config.error("q_lora_rank", "Give it, or null for a model with q_proj.")
    rank = config.size("q_lora_rank") if "q_lora_rank" in config else 0
    if rank % 8:
        raise config.unsupported("q_lora_rank", "The kernels need a multiple of 8.")
    return rank


def _pairing(model: ModelConfig, key: str, fixed: bool | None) -> bool:
    """Whether RoPE is interleaved. Where the model's code has `fixed` that, engines may still follow the key."""
    if fixed is None:
        return model.text.flag(key, True)
    fix = f"The code of {model.model_type} ignores it, and engines may not. Remove it, or to apply it the model_type."
    return bool(model.text.choice(key, [fixed], fix, fixed))


def _read_sparse(model: ModelConfig, family: Family, may_share: bool) -> Sparse:
    config, pairs = model.text, "indexer_rope_interleave"
    if family.index_interleaved is None:
        fix = f"Give the model_type {' or '.join(n for n, f in MLA_TYPES.items() if f.index_interleaved is not None)}."
        if model.model_type:
            raise config.unsupported("index_topk", f"{model.model_type} has no indexer. {fix}")
        if pairs not in config:
            raise config.error("model_type", f"Indexers differ in their RoPE. {fix} Or give {pairs}.")
    config.choice("index_head_dim", [INDEX.width], f"The indexer's kernels need {INDEX.width}.", INDEX.width)
    if "q_lora_rank" not in config:
        raise config.unsupported("q_lora_rank", "The indexer's queries come from that latent.")
    interleaved = _pairing(model, pairs, family.index_interleaved)
    return Sparse(config.size("index_topk"), config.size("index_n_heads"), interleaved, may_share)
