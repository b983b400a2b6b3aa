"""Reads a model's sizes from a preset or from its config.json. Presets use the same keys."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UserError, choices
from ..files import read_json, read_yaml
from ..paths import SEARCH_SPACES
from ..records import parse
from ..runtime.cache.layout import INDEX_WIDTH, PAGE_SIZE

DTYPE_SPELLINGS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16", "float16": "fp16", "half": "fp16"}
FP8_SPELLINGS = ("fp8", "e4m3", "fp8_e4m3", "float8_e4m3fn")


@dataclass(frozen=True)
class Model:
    hidden_size: int
    num_attention_heads: int
    kv_lora_rank: int
    qk_rope_head_dim: int
    q_lora_rank: int | None  # null where queries are projected in one step
    dtype: str | None = None
    torch_dtype: str | None = None  # the older name
    extra: dict[str, Any] = field(default_factory=dict)
    qk_nope_head_dim: int = 128
    v_head_dim: int = 128
    index_n_heads: int | None = None  # a dense model leaves these three out, or gives null or 0
    index_head_dim: int | None = INDEX_WIDTH
    index_topk: int | None = None


@dataclass(frozen=True)
class Deployment:
    model: Model
    tp: int
    dtype: str
    fp8_cache: bool = False
    page_size: int = PAGE_SIZE

    @property
    def heads(self) -> int:
        """On one GPU."""
        return self.model.num_attention_heads // self.tp

    @property
    def kv_dtype(self) -> str:
        return "fp8" if self.fp8_cache else self.dtype


def presets() -> dict[str, Path]:
    return {path.stem: path for path in (SEARCH_SPACES / "models").glob("*.yaml")}


def dtype_name(spelling: str) -> str:
    if name := DTYPE_SPELLINGS.get(spelling.lower().removeprefix("torch.")):
        return name
    raise UserError(f"unknown dtype {spelling!r}. {choices(spelling, set(DTYPE_SPELLINGS.values()))}")


def kv_dtype_name(spelling: str) -> str:
    plain = spelling.lower().removeprefix("torch.")
    if name := "fp8" if plain in FP8_SPELLINGS else DTYPE_SPELLINGS.get(plain):
        return name
    raise UserError(f"unknown cache dtype {spelling!r}. {choices(spelling, {'fp8', *DTYPE_SPELLINGS.values()})}")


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
    if isinstance(config, dict):
        config = config.get("text_config") or config
    if isinstance(config, dict) and "kv_lora_rank" not in config:
        raise UserError(f"{path} has no kv_lora_rank, so it is not an MLA model. Give the config.json of one.")
    model = parse(Model, config, f"{path}:")
    for key, value in vars(model).items():
        if isinstance(value, int) and not (0 < value <= 1 << 20 or (value == 0 and key.startswith("index_"))):
            raise UserError(f"{path}: {key} is {value}. Give a size from 1 to {1 << 20}.")
    return model


def deploy(name: str, tp: int = 1, dtype: str | None = None) -> Deployment:
    """Without `dtype`, a 16-bit checkpoint keeps its own, and any other is served in bf16."""
    model = read_model(name)
    heads = model.num_attention_heads
    if tp < 1 or heads % tp:
        fitting = ", ".join(str(size) for size in range(1, min(heads, 128) + 1) if heads % size == 0)
        raise UserError(f"--tp {tp} does not divide the {heads} heads of {name}. Choose from: {fitting}.")
    own = DTYPE_SPELLINGS.get(model.dtype or model.torch_dtype or "", "bf16")
    return Deployment(model, tp, dtype_name(dtype) if dtype else own)
