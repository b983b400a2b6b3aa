"""The model types whose attention has been matched against their own code, and where a config keeps its keys."""

from collections.abc import Collection
from typing import NamedTuple

from .keys import require_understood
from .settings import Settings


class Family(NamedTuple):
    """What an MLA model's code fixes or assumes, where its config may be silent."""

    nope: int = 128
    value: int = 128
    always_interleaved: bool = False  # it does not read rope_interleave
    index_interleaved: bool | None = None  # None where it has no indexer


MLA_TYPES = {
    "deepseek_v2": Family(always_interleaved=True),
    "deepseek_v3": Family(),
    "deepseek_v32": Family(always_interleaved=True, index_interleaved=False),
    "kimi_k2": Family(),
    "glm4_moe_lite": Family(192, 256),
    "glm_moe_dsa": Family(192, 256, always_interleaved=True, index_interleaved=True),
    "axk1": Family(),
    "youtu": Family(),
}
QWEN_TYPES = tuple(f"{name}{part}" for name in ("qwen4_exp", "qwen4", "qwen4_moe") for part in ("", "_text"))
WRAPPERS = ("kimi_k25",)  # they add images, and leave the attention of their text_config as it is


class ModelConfig:
    """A config.json of a supported type. `text` has the language model's keys, and may be `outer` itself."""

    def __init__(self, given: object) -> None:
        self.outer = Settings(given, "config")
        self.text = self.outer.section("text_config") if self.outer.values.get("text_config") else self.outer
        fix = f"tilefit has the attention of these: {', '.join((*MLA_TYPES, *QWEN_TYPES[::2]))}."
        self.model_type: str | None = self.text.choice("model_type", (*MLA_TYPES, *QWEN_TYPES, None), fix)
        fix = "If that model leaves the attention of its text_config as it is, pass text_config alone."
        self.outer.choice("model_type", (*WRAPPERS, *MLA_TYPES, *QWEN_TYPES, None), fix)
        if not self.model_type and not self.is_qwen:
            for name in self.text.names("architectures"):
                if not name.startswith(("DeepseekV2", "DeepseekV3")):
                    raise self.text.unsupported("architectures", "Give the model_type too.")

    @property
    def is_qwen(self) -> bool:
        if self.model_type:
            return self.model_type in QWEN_TYPES
        return "kv_lora_rank" not in self.text and "indexer_budget" in self.text.given

    @property
    def dtype(self) -> str:
        """That of a 16-bit checkpoint, and bf16 for any other."""
        places = ((one, key) for one in (self.text, self.outer) for key in ("dtype", "torch_dtype") if key in one)
        name = next((str(one.values[key]).removeprefix("torch.") for one, key in places), "")
        return "fp16" if name in ("float16", "fp16", "half") else "bf16"

    @property
    def quantization(self) -> Settings:
        return (self.text if self.text.values.get("quantization_config") else self.outer).section("quantization_config")

    def require_understood(self, known: Collection[str]) -> None:
        """`known` are the keys of `text` that the caller deals with. Beside text_config they can only be repeated."""
        require_understood(self.text, known)
        if self.outer is not self.text:
            repeated = [key for key, value in self.outer.given.items() if (key, value) in self.text.given.items()]
            require_understood(self.outer, ["text_config", *repeated])
