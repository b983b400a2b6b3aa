"""The layer's fused step from q_b_proj's output to the absorbed queries, which also caches the keys."""

from ..declare import CACHED, Flag, In, Op, bytes_of
from ..formats import MLA, PAGE_SIZE
from ..layer.promises import PROMISES
from .layer_queries import ABSORBING

OP = Op(
    "layer_gen_pre",
    doc="""As `layer_queries`, from x [T, H, nope + 64], which q_b_proj has made.

    `is_settled` promises that any kernel that may still run writes no input but x, and leaves the cache alone.
    """,
    arguments=dict(x=In("dtype", "tokens heads _head_width", "x_stride"), is_settled=Flag(), **ABSORBING),
    derived=dict(rows=lambda c: c.batch * c.q_len, head_rows=lambda c: c.heads * c.rows),
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("heads", "nope", "dtype", "kv_dtype"),
    axes=("q_len", "batch", "tokens"),
    dense=lambda s: dict(_head_width=s["nope"] + MLA.rope, page_size=PAGE_SIZE),
    tuned=False,
    brings=("layer_q_norm",),
    promises=PROMISES,
)
