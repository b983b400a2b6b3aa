from ..declare import ACTIVATIONS, Flag, In, Op, Out, bytes_of, cdiv
from ..formats import GROUP
from .qkv_a_gemm import matrices_are_aligned

OP = Op(
    "fp8_block_gemm",
    doc="""x[M, K] @ weight[N, K].T, for an e4m3 weight times float32 weight_scale [ceil(N / 128), ceil(K / 128)].

    A 16-bit x is first rounded as `quantize_fp8(x, ue8m0=ue8m0)` rounds it, and the result has its dtype. An e4m3
    x comes with x_scale [M, ceil(K / 128)], and gives bf16 unless `out` is fp16. It records no gradient.

    `static_weight=True` promises that no earlier kernel is still writing the weight, so reading it may start early.
    With `batch_invariant=True`, a row's bits do not depend on the other rows or on their number.
    """,
    arguments=dict(
        x=In("x_dtype", "m k", "x_stride", aligned=True),
        weight=In("fp8", "n k", "weight_stride", aligned=True),
        weight_scale=In("fp32", "_row_blocks _blocks", "weight_scale_stride weight_scale_step"),
        x_scale=In("fp32", "m _blocks", "x_scale_stride x_scale_step", scales="x"),
        ue8m0=Flag(),
        static_weight=Flag(),
        batch_invariant=Flag(),
        out=Out("dtype", "m n", "out_stride", aligned=True),
    ),
    derived=dict(
        _row_blocks=lambda c: cdiv(c.n, GROUP), _blocks=lambda c: cdiv(c.k, GROUP), aligned=matrices_are_aligned
    ),
    forms=[{**form, "x_dtype": narrow or form["dtype"]} for narrow in ("", "fp8") for form in ACTIVATIONS],
    facts=dict(x_bytes=bytes_of("x_dtype")),
    keys=("n", "k", "dtype", "x_dtype"),
    axes=("m",),
    needs="m n k",
    reference="products.fp8_gemm",
)
