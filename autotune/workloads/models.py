"""Reads a model's sizes from a preset or from its config.json. Presets use the same keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UserError, choices
from ..files import read_json, read_yaml
from ..paths import SEARCH_SPACES
from ..records import parse
from ..runtime.cache.layout import GROUP, INDEX_WIDTH, PAGE_SIZE

DTYPE_SPELLINGS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16"}
FP8_SPELLINGS = ("fp8", "e4m3", "fp8_e4m3", "float8_e4m3fn")
FLOAT_SPELLINGS = DTYPE_SPELLINGS | dict.fromkeys(FP8_SPELLINGS, "fp8")
MLA_KEYS = ("hidden_size", "num_attention_heads", "kv_lora_rank", "qk_rope_head_dim", "q_lora_rank")
QWEN_KEYS = (
    "num_attention_heads", "num_key_value_heads", "head_dim",
    "indexer_n_heads", "indexer_head_dim", "indexer_compress_ratio", "indexer_budget",
)  # fmt: skip


@dataclass(frozen=True)
class Model:
    """An MLA model has all of MLA_KEYS, and a Qwen model all of QWEN_KEYS. Neither has the other kind's."""

    hidden_size: int = 0
    num_attention_heads: int = 0
    kv_lora_rank: int = 0
    qk_rope_head_dim: int = 0
    q_lora_rank: int | None = None  # null where queries are projected in one step
    dtype: str | None = None
    torch_dtype: str | None = None  # the older name
    extra: dict[str, Any] = field(default_factory=dict)
    qk_nope_head_dim: int = 128
    v_head_dim: int = 128
    index_n_heads: int | None = None  # a dense model leaves these three out, or gives null or 0
    index_head_dim: int | None = INDEX_WIDTH
    index_topk: int | None = None
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    indexer_n_heads: int | None = None
    indexer_head_dim: int | None = None
    indexer_compress_ratio: int | None = None
    indexer_budget: int | None = None

    @property
    def is_mla(self) -> bool:
        """Otherwise it has Qwen's sparse attention."""
        return self.kv_lora_rank > 0

    @property
    def has_fp8_weights(self) -> bool:
        """Whether its checkpoint holds e4m3 with a scale for each block of 128 x 128."""
        scheme = self.extra.get("quantization_config")
        return (
            isinstance(scheme, dict)
            and scheme.get("quant_method") == "fp8"
            and scheme.get("weight_block_size") == [GROUP, GROUP]
            and scheme.get("fmt") in (None, *FP8_SPELLINGS)
        )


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
        """The same for a sparse layer's indexer. index_kw is wk on top of weights_proj, and is never e4m3."""
        model, heads = self.model, self.model.index_n_heads
        if not (model.index_topk and heads and model.q_lora_rank):
            return {}
        return {
            "index_q": (heads * INDEX_WIDTH, model.q_lora_rank),
            "index_kw": (INDEX_WIDTH + heads, model.hidden_size),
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


def _own_keys(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Those of its kind of model. An MLA config may have a head_dim too, which means something else."""
    if "kv_lora_rank" in config:
        own = {key: value for key, value in config.items() if key in MLA_KEYS or key not in QWEN_KEYS}
        missing = [key for key in MLA_KEYS if key not in own]
    elif any(config.get(key) is not None for key in QWEN_KEYS if key.startswith("indexer_")):
        own = {key: config[key] for key in (*QWEN_KEYS, "dtype", "torch_dtype") if config.get(key) is not None}
        missing = [key for key in QWEN_KEYS if key not in own]
        if (shared := config.get("indexer_kv_heads")) not in (None, 1):
            raise UserError(f"{path}: indexer_kv_heads is {shared!r}, but the indexer's heads share one key. Give 1.")
    else:
        raise UserError(
            f"{path} has no kv_lora_rank, so it is not an MLA model, and no indexer_budget, so it does not have "
            "Qwen's sparse attention. Give the config.json of either kind."
        )
    if missing:
        raise UserError(f"{path}: the key {missing[0]!r} is missing. Add it.")
    return own


def read_model(name: str) -> Model:
    """`name` is a preset, a config.json, or a folder that holds one."""
    path = Path(name)
    if preset := presets().get(name.lower()):
        path, config = preset, read_yaml(preset)
    elif name and (path.exists() or path.suffix == ".json"):
        path = path / "config.json" if path.is_dir() else path
        config = read_json(path)
    else:
        raise UserError(f"unknown model {name!r}. {choices(name, presets())} Or give the path of a config.json.")
    if isinstance(config, dict) and isinstance(text := config.get("text_config") or config, dict):
        scheme = {"quantization_config": text.get("quantization_config") or config.get("quantization_config")}
        config = {key: config[key] for key in ("dtype", "torch_dtype") if key in config} | text | scheme
    if isinstance(config, dict):
        config = _own_keys(config, path)
    model = parse(Model, config, f"{path}:")
    for key, value in vars(model).items():
        may_be_zero = key not in config or key.startswith("index_")
        if isinstance(value, int) and not (0 < value <= 1 << 20 or (value == 0 and may_be_zero)):
            raise UserError(f"{path}: {key} is {value}. Give a size from 1 to {1 << 20}.")
    if model.num_attention_heads % (model.num_key_value_heads or 1):
        raise UserError(f"{path}: num_key_value_heads does not divide num_attention_heads. Correct one of them.")
    if (model.indexer_budget or 0) % (model.indexer_compress_ratio or 1):
        raise UserError(f"{path}: indexer_compress_ratio does not divide indexer_budget. Correct one of them.")
    return model


def deploy(name: str, tp: int = 1, dtype: str | None = None) -> Deployment:
    """Without `dtype`, a 16-bit checkpoint keeps its own, and any other is served in bf16."""
    model = read_model(name)
    heads, kv_heads = model.num_attention_heads, model.num_key_value_heads or 1

    def fits(size: int) -> bool:
        return size > 0 and heads % size == 0 and max(size, kv_heads) % min(size, kv_heads) == 0

    if not fits(tp):
        fitting = ", ".join(map(str, filter(fits, range(1, min(heads, 128) + 1))))
        divided = f"{heads} heads" if model.is_mla else f"{heads} heads and {kv_heads} KV heads"
        raise UserError(f"--tp {tp} does not divide the {divided} of {name}. Choose from: {fitting}.")
    own = DTYPE_SPELLINGS.get(model.dtype or model.torch_dtype or "", "bf16")
    return Deployment(model, tp, dtype_name(dtype) if dtype else own, fp8_weights=model.has_fp8_weights)
