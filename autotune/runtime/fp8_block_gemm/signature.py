"""How calls of fp8_block_gemm are told apart."""

from typing import NamedTuple

from ..cache.layout import GROUP
from ..signature import Shape, Signature


class Call(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str  # of out
    x_dtype: str
    x_bytes: int  # 2 where x has yet to be quantised, and x_scale is null
    aligned: bool  # every row of x, weight and out starts and ends on 16 bytes, so 8 divides n and 16 divides k
    ue8m0: bool
    static_weight: bool
    x_stride: int  # strides are in elements
    weight_stride: int
    out_stride: int
    x_scale_stride: int  # from one token to the next
    x_scale_step: int  # from one block of K to the next
    weight_scale_stride: int
    weight_scale_step: int


def form_facts(form: Shape) -> dict[str, int]:
    return {"x_bytes": 1 if form["x_dtype"] == "fp8" else 2}


def dense_call(*, m: int, n: int, k: int, dtype: str = "bf16", x_dtype: str | None = None) -> Call:
    x_dtype, blocks, aligned = x_dtype or dtype, -(-k // GROUP), n % 8 == 0 and k % 16 == 0
    x_bytes = form_facts({"x_dtype": x_dtype})["x_bytes"]
    return Call(m, n, k, dtype, x_dtype, x_bytes, aligned, False, False, k, k, n, blocks, 1, blocks, 1)


SIGNATURE = Signature(
    name="fp8_block_gemm",
    keys=("n", "k", "dtype", "x_dtype"),
    axes=("m",),
    compiled=("dtype", "x_dtype"),
    tensors={"x": "x_dtype", "weight": "fp8", "weight_scale": "fp32", "x_scale": "fp32", "out": "dtype"},
    variables=Call._fields,
    dense_call=dense_call,
    optional=("x_scale",),
    form_facts=form_facts,
)
