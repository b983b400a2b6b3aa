"""How calls of layer_queries are told apart."""

from typing import NamedTuple

from ..cache import layout
from ..cache.layout import PAGE_SIZE
from ..layer.promises import PROMISES
from ..signature import Shape, Signature


class Call(NamedTuple):
    tokens: int
    batch: int
    heads: int
    k: int  # the columns of q_b_proj
    nope: int
    weights: str
    dtype: str
    kv_dtype: str
    kv_len: int = 1  # the bound on a length
    page_size: int = PAGE_SIZE
    pages: int = 0
    interleaved: bool = True
    ue8m0: bool = False
    first_row: int = 0  # of the first head. An e4m3 shard may start with some of the previous rank's rows.
    x_stride: int = 0  # strides are in elements
    key_stride: int = 0
    weight_stride: int = 0
    scale_stride: int = 0
    w_uk_stride: int = 0
    page_stride: int = 0
    slot_stride: int = 0
    table_stride: int = 0


def form_facts(form: Shape) -> dict[str, int]:
    return {"weight_bytes": 1 if form["weights"] == "fp8" else 2, **layout.form_facts(form)}


SIGNATURE = Signature(
    name="layer_queries",
    keys=("heads", "k", "nope", "weights", "dtype", "kv_dtype"),
    axes=("batch", "tokens"),
    compiled=("weights", "dtype", "kv_dtype"),
    tensors={
        **dict.fromkeys(("x", "key"), "dtype"),
        "weight": "weights",
        "weight_scale": "fp32",
        "w_uk": "dtype",
        **dict.fromkeys(("q_norm", "kv_norm"), "fp32"),
        **dict.fromkeys(("frequencies", "block_table", "cu_seqlens", "seq_lens"), "int32"),
        "kv_cache": "kv_dtype",
        "kv_scale": "fp32",
        "q": "dtype",
        **dict.fromkeys(("lengths", "places"), "int32"),
    },
    variables=Call._fields,
    dense_call=Call,
    scalars=("eps", "rope_factor", "kv_factor"),
    optional=("weight_scale", "q_norm", "kv_scale"),
    tuned=False,
    form_facts=form_facts,
    promises=PROMISES,
)
