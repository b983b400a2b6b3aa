"""How calls of paged_indexer_logits are told apart."""

from typing import NamedTuple

from ..cache.layout import INDEX_BYTES, INDEX_WIDTH, PAGE_SIZE
from ..promises import lengths_fit
from ..signature import Signature

LENGTHS = lengths_fit("paged_indexer_logits")


class Call(NamedTuple):
    heads: int
    q_len: int
    batch: int
    kv_len: int  # the host's bound on a length, at least 1
    page_size: int
    aligned: bool  # every row of q and every page starts on 16 bytes
    q_batch_stride: int  # strides are in elements
    q_token_stride: int
    q_head_stride: int
    weights_batch_stride: int
    weights_token_stride: int
    page_stride: int
    table_stride: int
    out_stride: int


def dense_call(*, heads: int, batch: int, kv_len: int, q_len: int = 1, page_size: int = PAGE_SIZE) -> Call:
    weights = q_len * heads, heads
    return Call(
        heads, q_len, batch, kv_len, page_size, page_size % 4 == 0,
        weights[0] * INDEX_WIDTH, heads * INDEX_WIDTH, INDEX_WIDTH, *weights,
        page_size * INDEX_BYTES, -(-kv_len // max(page_size, 1)), kv_len,
    )  # fmt: skip


SIGNATURE = Signature(
    name="paged_indexer_logits",
    keys=("page_size",),
    axes=("heads", "q_len", "batch", "kv_len"),
    compiled=(),
    tensors={
        "q": "fp8",
        "k_cache": "fp8",
        "weights": "fp32",
        "block_table": "int32",
        "seq_lens": "int32",
        "out": "fp32",
    },
    variables=Call._fields,
    dense_call=dense_call,
    lenders={"page_size": PAGE_SIZE},
    promises=(LENGTHS,),
)
