"""How calls of layer_index are told apart."""

from typing import NamedTuple

from ..cache.layout import PAGE_SIZE
from ..signature import Signature


class Call(NamedTuple):
    tokens: int
    heads: int
    dtype: str
    batch: int = 1
    page_size: int = PAGE_SIZE
    q_len: int = 1  # that of layer_prepare's even layout
    span: int = 1  # the rows of a group
    groups: int = 1
    table_width: int = 1  # of the groups' table
    table_stride: int = 0  # of block_table
    interleaved: bool = False
    ue8m0: bool = False
    kv_len: int = 1  # the bound on a length


def dense_call(*, tokens: int, heads: int, dtype: str = "bf16") -> Call:
    return Call(tokens, heads, dtype, groups=tokens)


SIGNATURE = Signature(
    name="layer_index",
    keys=("dtype",),
    axes=("heads", "tokens"),
    compiled=("dtype",),
    tensors={
        **dict.fromkeys(("q", "kw"), "dtype"),
        **dict.fromkeys(("norm", "turns"), "fp32"),
        **dict.fromkeys(("places", "lengths", "cu_seqlens", "block_table"), "int32"),
        "keys": "dtype",
        **dict.fromkeys(("slots", "rows"), "int32"),
        "codes": "fp8",
        "weights": "fp32",
        **dict.fromkeys(("group_table", "group_lengths", "ends", "seq_ids"), "int32"),
    },
    variables=Call._fields,
    dense_call=dense_call,
    scalars=("weight_factor",),
    tuned=False,
)
