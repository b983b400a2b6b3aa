"""Where a measurement goes in aiconfigurator's tables, and under which labels.

Their loader ignores some columns and takes the first of rows that then look alike, so whatever those labels cannot
tell apart from their own meaning is left out.
"""

from collections.abc import Callable
from typing import NamedTuple

from ..ops import operation
from ..ops.mla_decode.lengths import UNBOUNDED
from ..ops.typical_lengths import LENGTHS
from ..runtime.signature import Shape
from ..workloads.aiconfigurator import DEFAULT_MODEL
from ..workloads.layer import LAYER
from ..workloads.models import deploy

Cells = dict[str, int | float | str]


class Kind(NamedTuple):
    """One of their tables."""

    family: str
    file: str
    labels: tuple[str, ...]  # the columns of text after kernel_source
    sizes: tuple[str, ...]  # the whole numbers that follow


_CACHED, _SEQUENCES = ("mla_dtype", "kv_cache_dtype"), ("num_heads", "batch_size", "isl", "tp_size", "step")
_MODULE = "model", "architecture", *_CACHED, "gemm_type"
_BMM = Kind("mla_bmm", "mla_bmm_perf", ("bmm_dtype",), ("num_tokens", "num_heads"))
KINDS = {
    "gemm": Kind("gemm", "gemm_perf", ("gemm_dtype",), ("m", "n", "k")),
    "mla_gen_pre": _BMM,
    "mla_gen_post": _BMM,
    "mla_context": Kind("mla", "context_mla_perf", _CACHED, _SEQUENCES),
    "mla_generation": Kind("mla", "generation_mla_perf", _CACHED, _SEQUENCES),
    "mla_context_module": Kind("mla", "mla_context_module_perf", _MODULE, _SEQUENCES),
    "mla_generation_module": Kind("mla", "mla_generation_module_perf", _MODULE, _SEQUENCES),
}
_DTYPES = {"bf16": "bfloat16", "fp8": "fp8"}
_CHECKPOINT = {"model": "deepseek-ai/DeepSeek-V3", "architecture": "DeepseekV3ForCausalLM"}


class NoPlace(Exception):
    """Their tables have no row for a measurement. The message says why."""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NoPlace(reason)


def _gemm(op: str, shape: Shape) -> Cells:
    _require(shape.get("x_dtype") != "fp8", "their fp8_block rows include quantising the input")
    dtype = "fp8_block" if op == "fp8_block_gemm" else "bfloat16"
    return {"op_name": "gemm", "gemm_dtype": dtype, **{name: shape[name] for name in ("m", "n", "k")}}


def _bmm(op: str, shape: Shape) -> Cells:
    usual = {**operation(op).defaults, **operation(op).forms[0]}
    _require(usual.items() <= shape.items(), "their BMM rows are for DeepSeek's widths and layout")
    return {"op_name": op, "bmm_dtype": "bfloat16", "num_tokens": shape["tokens"], "num_heads": shape["heads"]}


def _sequences(shape: Shape) -> Cells:
    sizes = shape["heads"], shape["batch"], shape["q_len"], 1, shape["kv_len"] - shape["q_len"]
    return {"mla_dtype": "bfloat16", "kv_cache_dtype": _DTYPES[shape["kv_dtype"]]} | dict(
        zip(_SEQUENCES, sizes, strict=True)
    )


def _decode(op: str, shape: Shape) -> Cells:
    _require(shape["q_len"] == 1, "their generation rows have one new token a sequence")
    _require(shape["kv_len"] < UNBOUNDED, f"from kv_len={UNBOUNDED} on, the timed lengths are mixed")
    _require(LENGTHS not in shape, "their generation rows have sequences of one length")
    return {"op_name": "mla_generation", **_sequences(shape)}


def _prefill(op: str, shape: Shape) -> Cells:
    _require(shape["q_len"] == shape["kv_len"], "their context rows have no cached tokens")
    _require(shape["tokens"] == shape["batch"] * shape["q_len"], "their sequences are of equal length")
    _require((shape["head_dim"], shape["v_head_dim"]) == (192, 128), "their context rows are for DeepSeek's widths")
    return {"op_name": "mla_context", **_sequences(shape), "mla_dtype": _DTYPES[shape["kv_dtype"]]}


def _layer(op: str, shape: Shape) -> Cells:
    own = deploy(shape["model"], weights=shape["weights"])
    same = own.projections == deploy(DEFAULT_MODEL).projections and not own.model.index_topk
    _require(same, "their module tables are for DeepSeek-V3")
    _require(shape["q_len"] in (1, shape["kv_len"]), "their context rows have no cached tokens")
    name = "mla_context_module" if shape["q_len"] == shape["kv_len"] else "mla_generation_module"
    weights = "fp8_block" if shape["weights"] == "fp8" else "bfloat16"
    return {"op_name": name, **_CHECKPOINT, "gemm_type": weights, **_sequences(shape)}


_LABELLERS: dict[str, Callable[[str, Shape], Cells]] = {
    "qkv_a_gemm": _gemm,
    "fp8_block_gemm": _gemm,
    "mla_gen_pre": _bmm,
    "mla_gen_post": _bmm,
    "mla_decode": _decode,
    "mla_prefill": _prefill,
    LAYER: _layer,
}


def labelled(op: str, shape: Shape) -> Cells:
    """The op_name, labels and sizes of its row. Raises NoPlace."""
    _require(op in _LABELLERS, "they have no table for it")
    _require(shape["dtype"] == "bf16", "their tables have no fp16")
    return _LABELLERS[op](op, shape)
