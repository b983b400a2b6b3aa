"""How calls of append_indexer_k are told apart."""

from typing import NamedTuple

from ..cache.layout import INDEX_BYTES, INDEX_WIDTH, PAGE_SIZE
from ..promises import slots_exist
from ..signature import Signature

SLOTS = slots_exist("append_indexer_k", "k_cache")


class Call(NamedTuple):
    tokens: int
    page_size: int
    pages: int
    dtype: str
    ue8m0: bool
    aligned: bool  # every row of k and every page starts on 16 bytes
    k_stride: int  # strides are in elements
    page_stride: int


def dense_call(*, tokens: int, page_size: int = PAGE_SIZE, dtype: str = "bf16") -> Call:
    pages = -(-tokens // max(page_size, 1))
    return Call(tokens, page_size, pages, dtype, False, page_size % 4 == 0, INDEX_WIDTH, page_size * INDEX_BYTES)


SIGNATURE = Signature(
    name="append_indexer_k",
    keys=("page_size", "dtype"),
    axes=("tokens",),
    compiled=("dtype",),
    tensors={"k": "dtype", "k_cache": "fp8", "slots": "int32"},
    variables=Call._fields,
    dense_call=dense_call,
    tuned=False,
    promises=(SLOTS,),
)
