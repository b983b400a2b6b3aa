"""How calls of gather_mla are told apart."""

from typing import NamedTuple

from ..cache.layout import PAGE_SIZE, WIDTH, form_facts
from ..promises import Promise, offsets_ascend
from ..signature import Signature

OFFSETS = offsets_ascend("gather_mla", "cu_seqlens", "out")
POSITIONS = Promise(
    "bad_position",
    "gather_mla got a position outside block_table, or a page outside kv_cache. Correct starts or the table.",
)


class Call(NamedTuple):
    tokens: int  # the rows of out
    batch: int
    page_size: int  # at least 1
    pages: int
    table_width: int
    dtype: str
    kv_dtype: str
    kv_bytes: int
    aligned: bool  # every row of the cache and of out starts on 16 bytes
    has_starts: bool  # otherwise starts is null
    scale_on_device: bool  # kv_scale is a tensor; otherwise it is null, and kv_factor holds the scale
    page_stride: int  # strides are in elements
    slot_stride: int
    table_stride: int
    out_stride: int
    holds_scales: bool = False  # the cache is 656 bytes wide


def dense_call(
    *, tokens: int, batch: int = 1, page_size: int = PAGE_SIZE, dtype: str = "bf16", kv_dtype: str | None = None
) -> Call:
    pages, kv_dtype = -(-tokens // max(page_size, 1)), kv_dtype or dtype
    kv_bytes = form_facts({"kv_dtype": kv_dtype})["kv_bytes"]
    strides = page_size * WIDTH, WIDTH, pages, WIDTH
    return Call(tokens, batch, page_size, pages, pages, dtype, kv_dtype, kv_bytes, True, False, False, *strides)


SIGNATURE = Signature(
    name="gather_mla",
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("batch", "tokens"),
    compiled=("dtype", "kv_dtype"),
    tensors={
        "kv_cache": "kv_dtype",
        "block_table": "int32",
        "cu_seqlens": "int32",
        "starts": "int32",
        "kv_scale": "fp32",
        "out": "dtype",
    },
    variables=Call._fields,
    dense_call=dense_call,
    scalars=("kv_factor",),
    optional=("starts", "kv_scale"),
    tuned=False,
    form_facts=form_facts,
    promises=(OFFSETS, POSITIONS),
)
