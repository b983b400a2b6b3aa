"""How calls of layer_attend are told apart."""

from typing import NamedTuple

from ..cache.layout import PAGE_SIZE, form_facts
from ..layer.promises import LENGTHS
from ..signature import Signature


class Call(NamedTuple):
    tokens: int
    batch: int
    heads: int
    value: int
    kv_len: int  # the host's bound on a length
    dtype: str
    kv_dtype: str
    page_size: int = PAGE_SIZE
    q_batch_stride: int = 0  # strides are in elements
    q_head_stride: int = 0
    rope_batch_stride: int = 0
    rope_head_stride: int = 0
    page_stride: int = 0
    slot_stride: int = 0
    table_stride: int = 0
    w_uv_stride: int = 0


SIGNATURE = Signature(
    name="layer_attend",
    keys=("heads", "value", "page_size", "dtype", "kv_dtype"),
    axes=("batch", "tokens", "kv_len"),
    compiled=("dtype", "kv_dtype"),
    tensors={
        **dict.fromkeys(("q", "q_rope"), "dtype"),
        "kv_cache": "kv_dtype",
        **dict.fromkeys(("block_table", "seq_lens", "cu_seqlens"), "int32"),
        "w_uv": "dtype",
        "kv_scale": "fp32",
        "out": "dtype",
    },
    variables=Call._fields,
    dense_call=Call,
    scalars=("softmax_scale", "kv_factor"),
    optional=("kv_scale",),
    tuned=False,
    form_facts=form_facts,
    promises=(LENGTHS,),
)
