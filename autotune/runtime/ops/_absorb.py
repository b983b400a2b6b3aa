"""The two absorb products, which differ only in their names and usual sizes."""

from typing import Any

from ..declare import ACTIVATIONS, Described, Flag, In, Op, Out, Product
from ..signature import Shape
from ..views import View

N_MAJOR, K_MAJOR = LAYOUTS = ("n_major", "k_major")  # by the dimension of the weight that is contiguous


def _vendor(call: Any) -> Product:
    strides = call.x_token_stride, call.weight_stride, call.out_token_stride
    heads = call.heads, (call.x_head_stride, call.weight_head_stride, call.out_head_stride)
    return Product(call.dtype, call.tokens, call.n, call.k, bool(call.k_major), strides, *heads)


def declare(name: str, doc: str, x: str, weight: str, k: int, n: int, layout: str) -> Op:
    """The last three are what vLLM passes for DeepSeek."""

    def check(c: Described) -> None:
        if not c.weight.is_empty and c._weight_rows.strides[-1] != 1:
            raise ValueError(
                f"one of the last two dimensions of {weight} must be contiguous, but its strides are "
                f"{c.weight.stride}. Pass {weight}.contiguous()."
            )

    def dense(shape: Shape) -> Shape:
        rows = View.dense(shape["dtype"], (shape["heads"], shape["n"], shape["k"]))
        return {weight: rows.mT} if shape["layout"] == K_MAJOR else {}

    return Op(
        name,
        doc=f"""{doc}

        Either of the last two dimensions of `{weight}` may be the contiguous one. No gradient is recorded.
        With `batch_invariant=True`, a token's bits do not depend on the other tokens or on their number.
        """,
        arguments={
            x: In("dtype", "tokens heads k", "x_token_stride x_head_stride", aligned=True, called="x"),
            weight: In("dtype", "heads k n", any_strides=True, called="weight"),
            "out": Out("dtype", "tokens heads n", "out_token_stride out_head_stride", aligned=True),
            "batch_invariant": Flag(),
        },
        derived=dict(
            layout=lambda c: N_MAJOR if c.weight.strides[-1] == 1 else K_MAJOR,
            _weight_rows=lambda c: c.weight.mT if c.k_major else c.weight,
            weight_head_stride=lambda c: c._weight_rows.strides[0],
            weight_stride=lambda c: c._weight_rows.strides[1],
            aligned=lambda c: c._rows_aligned and c._weight_rows.rows_are_aligned,
        ),
        check=check,
        forms=[{"layout": one, **form} for one in dict.fromkeys((layout, *LAYOUTS)) for form in ACTIVATIONS],
        facts=dict(k_major=lambda form: int(form["layout"] == K_MAJOR)),
        keys=("k", "n", "layout", "dtype"),
        axes=("heads", "tokens"),
        defaults=dict(k=k, n=n),
        dense=dense,
        needs="tokens heads k n",
        reference="products.absorb",
        vendor=_vendor,
    )
