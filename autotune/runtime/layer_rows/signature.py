"""How calls of layer_rows are told apart."""

from typing import NamedTuple

from ..signature import Signature


class Call(NamedTuple):
    tokens: int  # the rows of out
    heads: int
    width: int
    dtype: str
    x_stride: int  # in elements
    out_stride: int
    aligned: bool = True  # every head starts and ends on 16 bytes
    has_sources: bool = False  # otherwise sources is null, and out is x
    has_turns: bool = True
    interleaved: bool = True


def dense_call(*, tokens: int, heads: int, width: int, dtype: str = "bf16") -> Call:
    return Call(tokens, heads, width, dtype, heads * width, heads * width)


SIGNATURE = Signature(
    name="layer_rows",
    keys=("width", "dtype"),
    axes=("heads", "tokens"),
    compiled=("dtype",),
    tensors={"x": "dtype", "sources": "int32", "turns": "fp32", "out": "dtype"},
    variables=Call._fields,
    dense_call=dense_call,
    optional=("sources", "turns"),
    tuned=False,
)
