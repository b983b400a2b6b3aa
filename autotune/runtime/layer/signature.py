"""How the rows of layer_step are told apart, and the steps for which a row can choose a kernel. No torch here."""

from typing import NamedTuple

from ..ops import layer_queries
from ..signature import Signature
from . import TABLE
from .dense import ABSORBED, whole


class Call(NamedTuple):
    q_len: int
    batch: int  # or the sequences that the rows of hidden would fill, if those are more
    kv_len: int
    n: int  # QKV-A's sizes
    k: int
    heads: int
    nope: int
    value: int
    weights: str
    dtype: str
    kv_dtype: str


SIGNATURE = Signature(
    name=TABLE,
    keys=Call._fields[3:],
    axes=Call._fields[:3],
    forms=layer_queries.OP.forms,
    facts=layer_queries.OP.facts,
    variables=Call._fields,
    dense_call=Call,
)

# The operation of each step of decode. With e4m3 weights, fp8_block_gemm stands in for qkv_a_gemm.
STEPS = {stage.name: stage.op for stage in (*ABSORBED.stages, *ABSORBED.fusions) if stage.op}
# Those that each fusion replaces.
FUSES = {
    fused.name: tuple(one.name for one in replaced if one.op)
    for fused, replaced in ABSORBED.fusions.items()
    if fused.op
}
WHOLE = whole.name  # the fusion that replaces all others


def operation_of(step: str, weights: str) -> str:
    return "fp8_block_gemm" if weights == "fp8" and STEPS[step] == "qkv_a_gemm" else STEPS[step]
