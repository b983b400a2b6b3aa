"""How calls of append_kv_int8 are told apart."""

from typing import NamedTuple

from ..promises import lengths_fit
from ..signature import Signature

LENGTHS = lengths_fit("append_kv_int8", "the caches hold")


class Call(NamedTuple):
    batch: int
    q_len: int
    kv_heads: int
    head_dim: int
    capacity: int
    dtype: str
    aligned: bool  # every row of every tensor but seq_lens starts and ends on 16 bytes
    k_batch_stride: int  # strides are in elements
    k_token_stride: int
    k_head_stride: int
    v_batch_stride: int
    v_token_stride: int
    v_head_stride: int
    k_cache_batch_stride: int
    k_cache_head_stride: int
    k_cache_slot_stride: int
    v_cache_batch_stride: int
    v_cache_head_stride: int
    v_cache_slot_stride: int
    k_scale_stride: int
    v_scale_stride: int


def dense_call(*, batch: int, kv_heads: int, q_len: int = 1, head_dim: int = 256, dtype: str = "bf16") -> Call:
    new, cache = ((q_len * kv_heads * head_dim, rows * head_dim, head_dim) for rows in (kv_heads, q_len))
    sizes = batch, q_len, kv_heads, head_dim, q_len
    return Call(*sizes, dtype, head_dim % 16 == 0, *new, *new, *cache, *cache, head_dim, head_dim)


SIGNATURE = Signature(
    name="append_kv_int8",
    keys=("kv_heads", "head_dim", "dtype"),
    axes=("batch", "q_len"),
    compiled=("dtype",),
    tensors={
        "k": "dtype",
        "v": "dtype",
        "k_cache": "int8",
        "v_cache": "int8",
        "seq_lens": "int32",
        "k_scale": "fp32",
        "v_scale": "fp32",
    },
    variables=Call._fields,
    dense_call=dense_call,
    tuned=False,
    promises=(LENGTHS,),
)
