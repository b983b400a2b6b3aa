"""How calls of indexer_logits are told apart."""

from typing import NamedTuple

from ..cache.layout import INDEX_WIDTH
from ..signature import Signature


class Call(NamedTuple):
    heads: int
    tokens: int
    kv_len: int  # the rows of k
    aligned: bool  # every row of q and k starts on 16 bytes
    q_token_stride: int  # strides are in elements
    q_head_stride: int
    weights_token_stride: int
    key_stride: int
    out_stride: int


def dense_call(*, heads: int, tokens: int, kv_len: int) -> Call:
    return Call(heads, tokens, kv_len, True, heads * INDEX_WIDTH, INDEX_WIDTH, heads, INDEX_WIDTH, kv_len)


SIGNATURE = Signature(
    name="indexer_logits",
    keys=(),
    axes=("heads", "tokens", "kv_len"),
    compiled=(),
    tensors={
        "q": "fp8",
        "k": "fp8",
        "k_scale": "fp32",
        "weights": "fp32",
        "starts": "int32",
        "ends": "int32",
        "out": "fp32",
    },
    variables=Call._fields,
    dense_call=dense_call,
)
