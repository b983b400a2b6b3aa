"""How calls of merge_states are told apart."""

from typing import NamedTuple

from ..signature import Signature


class Call(NamedTuple):
    """Rows have three leading dimensions, whatever the caller's tensors have."""

    batch: int
    tokens: int
    heads: int
    width: int
    dtype: str
    aligned: bool  # every row of out_a, out_b and out starts and ends on 16 bytes
    a_batch_stride: int  # strides are in elements
    a_token_stride: int
    a_head_stride: int
    lse_a_batch_stride: int
    lse_a_token_stride: int
    lse_a_head_stride: int
    b_batch_stride: int
    b_token_stride: int
    b_head_stride: int
    lse_b_batch_stride: int
    lse_b_token_stride: int
    lse_b_head_stride: int
    out_batch_stride: int
    out_token_stride: int
    out_head_stride: int
    lse_batch_stride: int
    lse_token_stride: int
    lse_head_stride: int


def dense_call(*, tokens: int, heads: int, width: int = 128, dtype: str = "bf16") -> Call:
    state = tokens * heads * width, heads * width, width, tokens * heads, heads, 1
    return Call(1, tokens, heads, width, dtype, width % 8 == 0, *state, *state, *state)


SIGNATURE = Signature(
    name="merge_states",
    keys=("dtype",),
    axes=("width", "heads", "tokens"),
    compiled=("dtype",),
    tensors={"out_a": "dtype", "lse_a": "fp32", "out_b": "dtype", "lse_b": "fp32", "out": "dtype", "lse": "fp32"},
    variables=Call._fields,
    dense_call=dense_call,
    tuned=False,
)
