"""What a row of one of aiconfigurator's tables asks for."""

import re
from collections.abc import Callable

from ..errors import UserError, choices
from ..ops.definition import MAX_SIZE
from .layer import LAYER
from .models import FP8_SPELLINGS
from .sheets import Sheet, cell_value

Sizes = dict[str, int | str]

DEFAULT_MODEL = "deepseek-v3"  # of the tables that name none
# The start of a checkpoint's name, in lower case and without its owner. The first that fits gives the preset.
_CHECKPOINTS = {
    "deepseek-v3.2": None,  # is sparse
    "deepseek-v3": "deepseek-v3",
    "deepseek-r1": "deepseek-v3",
    "deepseek-v2-lite": "deepseek-v2-lite",
    "kimi-k2": "kimi-k2",
    "glm-4.7-flash": "glm-4.7-flash",
}
_DTYPES = {"bfloat16": "bf16", "float16": "bf16", "bf16": "bf16", "fp8_block": "fp8_block"}
_DTYPES |= dict.fromkeys(FP8_SPELLINGS, "fp8")
_OTHER_DTYPES = re.compile(r"((nv|mx)?fp|int|float|w\d+a)\d\w*|sq")  # such as nvfp4 and int8_wo


class Lacking(Exception):
    """tilefit has no kernels for a row. The message names its kind."""


class Row:
    """Gives checked cells."""

    def __init__(self, sheet: Sheet, place: str) -> None:
        self._sheet, self._place, self.cells = sheet, place, sheet[place]
        self.name = self.text("op_name").lower()
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise UserError(f"{place}: op_name is {self.name!r}, which is no name. {choices(self.name, READERS)}")

    def has(self, column: str) -> bool:
        return column in self._sheet.columns

    def text(self, column: str) -> str:
        if not self.has(column):
            raise UserError(f"{self._sheet.place}: the column {column} is missing, and {self.name} needs it. Add it.")
        if column not in self.cells:
            raise UserError(f"{self._place}: {column} is empty. Fill it in, or delete the row.")
        return self.cells[column]

    def number(self, column: str, least: int = 1) -> int:
        if not isinstance(value := cell_value(self.text(column)), int) or not least <= value <= MAX_SIZE:
            raise UserError(
                f"{self._place}: {column} is {value!r}. Give a whole number from {least} to {MAX_SIZE}, in digits."
            )
        return value

    def dtype(self, column: str, *served: str) -> str:
        """One of `served`, or bf16, which it is in a table with no such column."""
        text = self.text(column).lower() if self.has(column) else "bf16"
        if _DTYPES.get(text) in ("bf16", *served):
            return _DTYPES[text]
        if text in _DTYPES or _OTHER_DTYPES.fullmatch(text):
            raise Lacking(f"{self.name} in {text}")
        raise UserError(f"{self._place}: {column} is {text!r}, which is no dtype. {choices(text, _DTYPES)}")


def _gemm(row: Row) -> tuple[str, Sizes]:
    """With block-fp8 weights, the input is bf16 and its quantising is part of the call."""
    op = "qkv_a_gemm" if row.dtype("gemm_dtype", "fp8_block") == "bf16" else "fp8_block_gemm"
    return op, {name: row.number(name) for name in ("m", "n", "k")}


def _bmm(row: Row) -> tuple[str, Sizes]:
    row.dtype("bmm_dtype")
    return row.name, {"heads": row.number("num_heads"), "tokens": row.number("num_tokens")}


def _sequences(row: Row) -> Sizes:
    if "tp_size" in row.cells:
        row.number("tp_size")  # is only checked, since num_heads is one GPU's already
    heads, batch, new = (row.number(column) for column in ("num_heads", "batch_size", "isl"))
    return {"heads": heads, "batch": batch, "q_len": new, "kv_len": new + row.number("step", least=0)}


def _cache(row: Row) -> Sizes:
    return {"kv_dtype": "fp8"} if row.dtype("kv_cache_dtype", "fp8") == "fp8" else {}


def _preset(row: Row) -> str:
    name = row.text("model").lower().rpartition("/")[2]
    if preset := next((preset for start, preset in _CHECKPOINTS.items() if name.startswith(start)), None):
        return preset
    raise Lacking(f"{row.name} of {row.cells['model']}")


def _weights(row: Row) -> str:
    return row.dtype("gemm_type", "fp8_block").removesuffix("_block")


def _module(row: Row) -> tuple[str, Sizes]:
    for column in ("model", "mla_dtype", "kv_cache_dtype", "gemm_type"):
        row.text(column)
    row.dtype("mla_dtype")
    return LAYER, {"model": _preset(row), "weights": _weights(row), **_sequences(row), **_cache(row)}


def _wide_module(row: Row) -> tuple[str, Sizes]:
    """SGLang's wideep tables time the layer under the names of attention.

    Their mla_dtype and kv_cache_dtype are constants that did not describe the run, and the older ones have no model
    or gemm_type. In generation, their isl counts the cached tokens too.
    """
    for column in ("mla_dtype", "kv_cache_dtype"):
        row.dtype(column, "fp8", "fp8_block")
    model = _preset(row) if row.has("model") else DEFAULT_MODEL
    sizes = _sequences(row) | ({"q_len": 1} if row.name == "mla_generation" else {})
    return LAYER, {"model": model, "weights": _weights(row) if row.has("gemm_type") else "fp8", **sizes}


def _attention(row: Row) -> tuple[str, Sizes]:
    if "gemm_type" in row.cells or row.cells.get("mla_dtype", "").lower() == "fp8_block":
        return _wide_module(row)
    if row.name == "mla_generation":
        row.dtype("mla_dtype")
        return "mla_decode", _sequences(row) | _cache(row)
    _cache(row)  # is only checked, since the new tokens' keys do not come from the cache
    return "mla_prefill", _sequences(row) | ({"kv_dtype": "fp8"} if row.dtype("mla_dtype", "fp8") == "fp8" else {})


READERS: dict[str, Callable[[Row], tuple[str, Sizes]]] = {
    "gemm": _gemm,
    "mla_gen_pre": _bmm,
    "mla_gen_post": _bmm,
    "mla_context": _attention,
    "mla_generation": _attention,
    "mla_context_module": _module,
    "mla_generation_module": _module,
}


def read_row(sheet: Sheet, place: str) -> tuple[str, Sizes]:
    """Our operation, or the layer, and its sizes. Raises Lacking."""
    row = Row(sheet, place)
    if row.name not in READERS:
        raise Lacking(row.name)
    return READERS[row.name](row)
