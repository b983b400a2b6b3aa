"""How calls of the absorb products are told apart."""

import functools
from typing import NamedTuple

from ..signature import Signature

N_MAJOR, K_MAJOR = LAYOUTS = ("n_major", "k_major")  # by the dimension of the weight that is contiguous


class Call(NamedTuple):
    heads: int
    tokens: int
    k: int
    n: int
    layout: str
    dtype: str
    k_major: int
    x_token_stride: int  # in elements, like all of these
    x_head_stride: int
    weight_head_stride: int
    weight_stride: int  # of its other dimension that is not contiguous
    out_token_stride: int
    out_head_stride: int
    aligned: bool  # every row of every tensor starts and ends on a 16-byte boundary, so 8 divides k and n


def dense_call(*, heads: int, tokens: int, k: int, n: int, layout: str, dtype: str = "bf16") -> Call:
    if layout not in LAYOUTS:
        raise ValueError(f"layout must be {' or '.join(LAYOUTS)}, not {layout!r}")
    k_major, aligned = int(layout == K_MAJOR), k % 8 == 0 and n % 8 == 0
    strides = heads * k, k, k * n, k if k_major else n, heads * n, n
    return Call(heads, tokens, k, n, layout, dtype, k_major, *strides, aligned)


class Product(NamedTuple):
    """One of the two: its name, those of its inputs, and what vLLM passes for DeepSeek."""

    name: str
    x: str
    weight: str
    k: int
    n: int
    layout: str

    def signature(self) -> Signature:
        return Signature(
            name=self.name,
            keys=("k", "n", "layout", "dtype"),
            axes=("heads", "tokens"),
            compiled=("layout", "dtype"),
            tensors={"x": "dtype", "weight": "dtype", "out": "dtype"},
            variables=Call._fields,
            dense_call=functools.partial(dense_call, k=self.k, n=self.n, layout=self.layout),
            form_facts=lambda form: {"k_major": int(form["layout"] == K_MAJOR)},
        )


PRE = Product("mla_gen_pre", "q_nope", "w_uk", k=128, n=512, layout=N_MAJOR)
POST = Product("mla_gen_post", "attn", "w_uv", k=512, n=128, layout=K_MAJOR)
