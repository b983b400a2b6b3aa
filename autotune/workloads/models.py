"""Reads a model's sizes from a preset or from its config.json. Presets use the same keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError, choices
from ..files import read_json, read_yaml
from ..paths import SEARCH_SPACES
from ..runtime.formats import INDEX, MLA, PAGE_SIZE
from ..runtime.layer.config import read_config
from ..runtime.layer.families import ModelConfig
from ..runtime.layer.quantization import quantizes_attention, require_block_fp8
from ..runtime.layer.settings import Settings
from . import qwen

DTYPE_SPELLINGS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16"}
FP8_SPELLINGS = ("fp8", "e4m3", "fp8_e4m3", "float8_e4m3fn")
FLOAT_SPELLINGS = DTYPE_SPELLINGS | dict.fromkeys(FP8_SPELLINGS, "fp8")
MLA_KEYS = ("hidden_size", "num_attention_heads", "kv_lora_rank", "qk_rope_head_dim", "q_lora_rank")


@dataclass(frozen=True)
class Model:
    """An MLA model has all of MLA_KEYS, and a Qwen model all of qwen.SIZE_KEYS. Neither has the other kind's."""

    hidden_size: int = 0
    num_attention_heads: int = 0
    kv_lora_rank: int = 0
    qk_rope_head_dim: int = 0
    q_lora_rank: int | None = None  # null where queries are projected in one step
    qk_nope_head_dim: int = 128
    v_head_dim: int = 128
    index_n_heads: int | None = None  # of a sparse model, like index_topk
    index_head_dim: int | None = INDEX.width
    index_topk: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    indexer_n_heads: int | None = None
    indexer_head_dim: int | None = None
    indexer_compress_ratio: int | None = None
    indexer_budget: int | None = None
    dtype: str = "bf16"  # that of a 16-bit checkpoint
    has_fp8_weights: bool = False  # attention is e4m3, with a scale for each block of 128 x 128

    @property
    def is_mla(self) -> bool:
        """Otherwise it has Qwen's sparse attention."""
        return self.kv_lora_rank > 0


@dataclass(frozen=True)
class Deployment:
    model: Model
    tp: int
    dtype: str
    fp8_cache: bool = False
    page_size: int = PAGE_SIZE
    int8_cache: bool = False
    fp8_weights: bool = False

    @property
    def heads(self) -> int:
        """On one GPU."""
        return self.model.num_attention_heads // self.tp

    @property
    def kv_heads(self) -> int:
        """On one GPU. Where there are more GPUs than KV heads, each has a copy of one."""
        return max((self.model.num_key_value_heads or 1) // self.tp, 1)

    @property
    def kv_dtype(self) -> str:
        return "fp8" if self.fp8_cache else "int8" if self.int8_cache else self.dtype

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The (n, k) of each weight of an MLA layer, on one GPU. With no q_lora_rank, q_b is q_proj."""
        model = self.model
        if not model.is_mla:
            return {}
        nope, rope = model.qk_nope_head_dim, model.qk_rope_head_dim
        return {
            "qkv_a": ((model.q_lora_rank or 0) + model.kv_lora_rank + rope, model.hidden_size),
            "q_b": (self.heads * (nope + rope), model.q_lora_rank or model.hidden_size),
            "kv_b": (self.heads * (nope + model.v_head_dim), model.kv_lora_rank),
            "o": (model.hidden_size, self.heads * model.v_head_dim),
        }

    @property
    def index_projections(self) -> dict[str, tuple[int, int]]:
        """The same for a sparse layer's indexer. index_kw is wk on top of weights_proj, and is never e4m3.

        index_q_b is index_q on top of q_b, which a decode step takes in one product.
        """
        model, heads = self.model, self.model.index_n_heads
        if not (model.index_topk and heads and model.q_lora_rank):
            return {}
        return {
            "index_q": (heads * INDEX.width, model.q_lora_rank),
            "index_q_b": (heads * INDEX.width + self.projections["q_b"][0], model.q_lora_rank),
            "index_kw": (INDEX.width + heads, model.hidden_size),
        }


def presets() -> dict[str, Path]:
    return {path.stem: path for path in (SEARCH_SPACES / "models").glob("*.yaml")}


def _one_name(kind: str, spelling: str, names: dict[str, str]) -> str:
    if name := names.get(spelling.lower().removeprefix("torch.")):
        return name
    raise UserError(f"unknown {kind} {spelling!r}. {choices(spelling, set(names.values()))}")


def dtype_name(spelling: str) -> str:
    return _one_name("dtype", spelling, DTYPE_SPELLINGS)


def x_dtype_name(spelling: str) -> str:
    return _one_name("x_dtype", spelling, FLOAT_SPELLINGS)


def weights_name(spelling: str) -> str:
    return _one_name("weight dtype", spelling, FLOAT_SPELLINGS | {"fp8_block": "fp8"})


def kv_dtype_name(spelling: str) -> str:
    return _one_name("cache dtype", spelling, FLOAT_SPELLINGS | {"int8": "int8"})


def read_model(name: str, *, own_weights: bool = True) -> Model:
    """`name` is a preset, a config.json, or a folder that holds one. Without `own_weights`, it is taken as 16-bit."""
    path = Path(name)
    if preset := presets().get(name.lower()):
        path, config = preset, read_yaml(preset)
    elif name and (path.exists() or path.suffix == ".json"):
        path = path / "config.json" if path.is_dir() else path
        config = read_json(path)
    else:
        raise UserError(f"unknown model {name!r}. {choices(name, presets())} Or give the path of a config.json.")
    try:
        return _model(ModelConfig(config), path, own_weights)
    except (TypeError, ValueError) as error:
        raise UserError(f"{path}: {error}") from None


def _model(config: ModelConfig, path: Path, own_weights: bool) -> Model:
    if config.is_qwen:
        sizes: dict[str, Any] = qwen.read_sizes(config)
        return Model(**sizes, dtype=config.dtype)
    read = read_config(config.outer.given)
    scheme, layers = _quantization(config, path), config.text.size("num_hidden_layers", 1)
    if is_quantized := own_weights and quantizes_attention(scheme, read.projections, layers):
        require_block_fp8(scheme)
    return Model(
        read.hidden, read.heads, MLA.latent, MLA.rope, read.q_rank or None, read.nope, read.value,
        index_n_heads=read.sparse.heads if read.sparse else None,
        index_topk=read.sparse.topk if read.sparse else None,
        dtype=read.dtype,
        has_fp8_weights=is_quantized,
    )  # fmt: skip


def _quantization(config: ModelConfig, path: Path) -> Settings:
    """NVIDIA's older exports keep theirs in a file of its own."""
    if config.quantization.values or not (beside := path.with_name("hf_quant_config.json")).exists():
        return config.quantization
    scheme = Settings(read_json(beside), beside.stem).section("quantization")
    return Settings({"quant_method": "modelopt", **scheme.given}, scheme.name)


def deploy(name: str, tp: int = 1, dtype: str | None = None, weights: str | None = None) -> Deployment:
    """`dtype` and `weights` overrule the checkpoint's. One that is not 16-bit is otherwise served in bf16."""
    model = read_model(name, own_weights=weights is None)
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads or 1

    def fits(size: int) -> bool:
        return size > 0 and heads % size == 0 and max(size, kv_heads) % min(size, kv_heads) == 0

    if not fits(tp):
        fitting = ", ".join(map(str, filter(fits, range(1, min(heads, 128) + 1))))
        divided = f"{heads} heads" if model.is_mla else f"{heads} heads and {kv_heads} KV heads"
        raise UserError(f"--tp {tp} does not divide the {divided} of {name}. Choose from: {fitting}.")
    fp8_weights = model.has_fp8_weights if weights is None else weights_name(weights) == "fp8"
    return Deployment(model, tp, dtype_name(dtype) if dtype else model.dtype, fp8_weights=fp8_weights)
