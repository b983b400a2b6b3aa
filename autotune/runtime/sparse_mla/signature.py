"""How calls of sparse_mla are told apart."""

from typing import NamedTuple

from ..cache.layout import LATENT, SCALED_WIDTH, TOP_K, WIDTH
from ..signature import Shape, Signature


class Call(NamedTuple):
    heads: int
    tokens: int
    k: int  # entries in a row of indices, at least 1
    page_size: int  # 1 for a flat cache
    cache_slots: int  # at least 1. An index is valid if it is below this and not negative
    dtype: str
    kv_dtype: str  # fp8 is the 656-byte cache
    holds_scales: int
    aligned: bool  # every row of q, q_rope, the cache and out starts on 16 bytes
    rope_offset: int  # where the rotary channels start in a row of q_rope: LATENT if it is the joined query, else 0
    q_token_stride: int  # strides are in elements
    q_head_stride: int
    rope_token_stride: int
    rope_head_stride: int
    page_stride: int
    slot_stride: int
    indices_stride: int
    out_token_stride: int
    out_head_stride: int
    lse_token_stride: int
    lse_head_stride: int


def form_facts(form: Shape) -> dict[str, int]:
    return {"holds_scales": int(form["kv_dtype"] == "fp8")}


def dense_call(*, heads: int, tokens: int, k: int = TOP_K, dtype: str = "bf16", kv_dtype: str | None = None) -> Call:
    scaled = kv_dtype == "fp8"
    query, out, lse = ((heads * width, width) for width in (WIDTH, LATENT, 1))
    row = SCALED_WIDTH if scaled else WIDTH
    return Call(
        heads, tokens, k, 1, max(k, 1), dtype, kv_dtype or dtype, int(scaled), True, LATENT,
        *query, *query, row, row, k, *out, *lse,
    )  # fmt: skip


SIGNATURE = Signature(
    name="sparse_mla",
    keys=("k", "dtype", "kv_dtype"),
    axes=("heads", "tokens"),
    compiled=("dtype", "kv_dtype"),
    tensors={"q": "dtype", "q_rope": "dtype", "kv": "kv_dtype", "indices": "int32", "out": "dtype", "lse": "fp32"},
    variables=Call._fields,
    dense_call=dense_call,
    scalars=("softmax_scale",),
    lenders={"k": TOP_K},
    form_facts=form_facts,
)
