"""How calls of qkv_a_gemm are told apart."""

from typing import NamedTuple

from ..signature import Signature


class Call(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str
    x_stride: int  # elements from one row to the next
    weight_stride: int
    out_stride: int
    aligned: bool  # every row of every tensor starts and ends on a 16-byte boundary, so 8 divides n and k
    static_weight: bool


def dense_call(*, m: int, n: int, k: int, dtype: str = "bf16") -> Call:
    return Call(m, n, k, dtype, k, k, n, aligned=n % 8 == 0 and k % 8 == 0, static_weight=False)


SIGNATURE = Signature(
    name="qkv_a_gemm",
    keys=("n", "k", "dtype"),
    axes=("m",),
    compiled=("dtype",),
    tensors={"x": "dtype", "weight": "dtype", "out": "dtype"},
    variables=Call._fields,
    dense_call=dense_call,
)
