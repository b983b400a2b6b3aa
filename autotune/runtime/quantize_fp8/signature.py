"""How calls of quantize_fp8 are told apart."""

from typing import NamedTuple

from ..cache.layout import GROUP
from ..signature import Signature


class Call(NamedTuple):
    m: int  # rows, over all leading dimensions
    k: int
    dtype: str
    ue8m0: bool
    aligned: bool  # every row of x and out starts and ends on 16 bytes
    x_stride: int  # strides are in elements
    out_stride: int
    scales_stride: int


def dense_call(*, m: int, k: int, dtype: str = "bf16") -> Call:
    return Call(m, k, dtype, False, k % 16 == 0, k, k, -(-k // GROUP))


SIGNATURE = Signature(
    name="quantize_fp8",
    keys=("dtype",),
    axes=("k", "m"),
    compiled=("dtype",),
    tensors={"x": "dtype", "out": "fp8", "scales": "fp32"},
    variables=Call._fields,
    dense_call=dense_call,
    tuned=False,
)
