"""How calls of topk_indices are told apart."""

from typing import NamedTuple

from ..cache.layout import PAGE_SIZE, TOP_K
from ..signature import Signature


class Call(NamedTuple):
    tokens: int  # rows
    kv_len: int  # columns, at least 1
    k: int
    has_starts: bool  # otherwise starts is null
    has_table: bool  # likewise
    has_ids: bool
    page_size: int
    table_rows: int
    reach: int  # positions that a row of the table addresses, or kv_len if that is less
    logits_stride: int  # strides are in elements
    table_stride: int
    out_stride: int


def dense_call(*, tokens: int, kv_len: int, k: int = TOP_K) -> Call:
    return Call(tokens, kv_len, k, False, False, False, PAGE_SIZE, 0, kv_len, kv_len, 0, k)


SIGNATURE = Signature(
    name="topk_indices",
    keys=("k",),
    axes=("tokens", "kv_len"),
    compiled=(),
    tensors={"logits": "fp32", **dict.fromkeys(("ends", "starts", "block_table", "seq_ids", "out"), "int32")},
    variables=Call._fields,
    dense_call=dense_call,
    optional=("starts", "block_table", "seq_ids"),
    lenders={"k": TOP_K},
)
