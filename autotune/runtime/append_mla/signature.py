"""How calls of append_mla are told apart."""

from typing import NamedTuple

from ..cache.layout import LATENT, PAGE_SIZE, ROPE, WIDTH, form_facts
from ..promises import slots_exist
from ..signature import Signature

SLOTS = slots_exist("append_mla", "kv_cache")


class Call(NamedTuple):
    tokens: int
    page_size: int
    pages: int
    dtype: str
    kv_dtype: str
    kv_bytes: int
    aligned: bool  # every row of latent, k_rope and the cache starts on 16 bytes
    scale_on_device: bool  # kv_scale is a tensor; otherwise it is null, and kv_factor holds the scale
    latent_stride: int  # strides are in elements
    rope_stride: int
    page_stride: int
    slot_stride: int
    holds_scales: bool = False  # the cache is 656 bytes wide


def dense_call(*, tokens: int, page_size: int = PAGE_SIZE, dtype: str = "bf16", kv_dtype: str | None = None) -> Call:
    pages, kv_dtype = -(-tokens // max(page_size, 1)), kv_dtype or dtype
    kv_bytes = form_facts({"kv_dtype": kv_dtype})["kv_bytes"]
    strides = LATENT, ROPE, page_size * WIDTH, WIDTH
    return Call(tokens, page_size, pages, dtype, kv_dtype, kv_bytes, True, False, *strides)


SIGNATURE = Signature(
    name="append_mla",
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("tokens",),
    compiled=("dtype", "kv_dtype"),
    tensors={"latent": "dtype", "k_rope": "dtype", "kv_cache": "kv_dtype", "slots": "int32", "kv_scale": "fp32"},
    variables=Call._fields,
    dense_call=dense_call,
    scalars=("kv_factor",),
    optional=("kv_scale",),
    tuned=False,
    form_facts=form_facts,
    promises=(SLOTS,),
)
