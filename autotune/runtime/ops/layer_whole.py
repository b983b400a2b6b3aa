"""The layer's whole decode step as one kernel. The rows of layer_step choose among its schedules."""

from ..declare import Flag, In, Op, Out, Real
from ..formats import MLA, PAGE_SIZE
from ..layer.promises import PROMISES
from . import layer_queries

MOST_TOKENS = 8


def _projection(name: str, rows: str, columns: str) -> dict[str, In]:
    scale = In("fp32", f"_{name}_row_blocks _{name}_blocks", scales=name)
    return {name: In("weights", f"{rows} {columns}"), f"{name}_scale": scale}


OP = Op(
    "layer_whole",
    doc="""Takes x [T, K] through all of a dense layer's absorbed form, and caches its keys. `out` may be x.

    No earlier kernel may still be writing a weight, a norm or the frequencies. Those, x and the cache are aligned.
    """,
    arguments=dict(
        x=In("dtype", "tokens k", "x_stride"),
        **_projection("qkv_a", "n", "k"),
        **_projection("q_b", "_q_rows", "_q_columns"),
        **_projection("o", "k", "_heads_width"),
        q_norm=In("fp32", "_q_columns", optional=True),
        w_uv=In("dtype", "heads value _latent", "w_uv_stride"),
        **layer_queries.CACHING,
        softmax_scale=Real(),
        ue8m0=Flag(),
        out=Out("dtype", "tokens k", "out_stride", may_be="x"),
    ),
    derived=dict(
        rank=lambda c: c._q_columns if c.q_norm else 0,
        first_row=lambda c: c._q_rows - c.heads * (c.nope + c._rope),  # as in layer_queries
    ),
    forms=layer_queries.OP.forms,
    facts=layer_queries.OP.facts,
    keys=("n", "k", "heads", "nope", "value", "weights", "dtype", "kv_dtype"),
    axes=("q_len", "batch", "tokens", "kv_len"),
    dense=lambda s: dict(
        _q_rows=s["heads"] * (s["nope"] + MLA.rope), _q_columns=s["n"] - MLA.width or s["k"], page_size=PAGE_SIZE,
        _heads_width=s["heads"] * s["value"], q_norm=s["n"] > MLA.width or None,
    ),
    tuned=False,
    promises=PROMISES,
)  # fmt: skip
