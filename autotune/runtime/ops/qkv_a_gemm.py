from ..declare import ACTIVATIONS, Described, Flag, In, Op, Out, Product


def matrices_are_aligned(c: Described) -> bool:
    """Every row starts and ends on a 16-byte boundary, clear of the next. So 8 divides n and k."""
    return bool(c._rows_aligned and c.x_stride >= c.k and c.weight_stride >= c.k)


OP = Op(
    "qkv_a_gemm",
    doc="""x[M, K] @ weight[N, K].T in bf16 or fp16, summed in float32. It records no gradient.

    `static_weight=True` promises that no earlier kernel is still writing the weight, so reading it may start early.
    With `batch_invariant=True`, a row's bits do not depend on the other rows or on their number.
    """,
    arguments=dict(
        x=In("dtype", "m k", "x_stride", aligned=True),
        weight=In("dtype", "n k", "weight_stride", aligned=True),
        out=Out("dtype", "m n", "out_stride", aligned=True),
        static_weight=Flag(),
        batch_invariant=Flag(),
    ),
    derived=dict(aligned=matrices_are_aligned),
    forms=ACTIVATIONS,
    keys=("n", "k", "dtype"),
    axes=("m",),
    needs="m n k",
    reference="products.gemm",
    vendor=lambda call: Product(
        call.dtype, call.m, call.n, call.k, True, (call.x_stride, call.weight_stride, call.out_stride)
    ),
)
