"""How the rows of layer_step are told apart, and the steps for which a row can choose a kernel. No torch here."""

from typing import NamedTuple

from ..signature import Signature
from . import TABLE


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
    compiled=("weights", "dtype", "kv_dtype"),
    tensors={},
    variables=Call._fields,
    dense_call=Call,
)

# The operation of each step of decode. With e4m3 weights, fp8_block_gemm stands in for qkv_a_gemm.
STEPS = {
    "qkv_a": "qkv_a_gemm", "q_b": "qkv_a_gemm", "gen_pre": "mla_gen_pre", "decode": "mla_decode",
    "gen_post": "mla_gen_post", "o": "qkv_a_gemm", "queries": "layer_queries", "attend": "layer_attend",
}  # fmt: skip
FUSES = {"queries": ("q_b", "gen_pre"), "attend": ("decode", "gen_post")}  # the steps that each replaces
MOST_FUSED_KEYS = 1 << 24  # a longer bound would overflow the positions of layer_attend's schedule


class QuerySettings(NamedTuple):
    """The numbers that layer_queries takes."""

    kv_len: int
    interleaved: bool
    ue8m0: bool
    eps: float
    rope_factor: float


def operation_of(step: str, weights: str) -> str:
    return "fp8_block_gemm" if weights == "fp8" and STEPS[step] == "qkv_a_gemm" else STEPS[step]
