"""The layer's fused step from QKV-A to the absorbed queries. The rows of layer_step choose among its kernels."""

from ..declare import CACHED, Cache, Flag, In, Op, Out, Scale, Size, bytes_of, cdiv
from ..formats import GROUP, MLA, MLA_FP8, PAGE_SIZE
from ..layer.promises import PROMISES
from .layer_prepare import BATCH, FLOATS

# What each fused kernel takes that caches the keys and absorbs the queries.
CACHING = dict(
    w_uk=In("dtype", "heads nope _latent", "w_uk_stride"),
    kv_norm=In("fp32", "_latent"),
    frequencies=In("int32", "_rope"),
    **BATCH,
    kv_cache=Cache(formats=(MLA, MLA_FP8), aligned=False, is_written=True),
    **FLOATS,
    kv_scale=Scale(of="kv_cache"),
    kv_len=Size(1),
    q_len=Size(1),
    interleaved=Flag(True),
)
# What either kernel that makes attention's query takes and gives, besides its input.
ABSORBING = dict(
    key=In("dtype", "tokens _width", "key_stride"),
    **CACHING,
    q=Out("dtype", "batch q_len heads _width"),
    lengths=Out("int32", "batch"),
    places=Out("int32", "tokens"),
)

OP = Op(
    "layer_queries",
    doc="""Caches `key` [T, 576], and takes x [T, K] through `q_norm`, `weight` and w_uk [H, nope, 512].

    Gives q [B, q_len, H, 576], the lengths to attend to, and each token's row of q or -1. A sequence's tokens are
    its last rows, and the others get zeros. One with no token gets length 0, and junk in q. No earlier kernel may still
    be writing a weight, a norm or the frequencies, and each of those is dense and aligned.
    """,
    arguments=dict(
        x=In("dtype", "tokens k", "x_stride"),
        weight=In("weights", "_n k", "weight_stride"),
        weight_scale=In("fp32", "_row_blocks _blocks", "scale_stride", scales="weight"),
        q_norm=In("fp32", "k", optional=True),
        ue8m0=Flag(),
        **ABSORBING,
    ),
    derived=dict(
        _row_blocks=lambda c: cdiv(c._n, GROUP),
        _blocks=lambda c: cdiv(c.k, GROUP),
        # Of the first head. An e4m3 shard may start with some of the previous rank's rows.
        first_row=lambda c: c._n - c.heads * (c.nope + c._rope),
    ),
    forms=[{"weights": weights, **form} for form in CACHED for weights in (form["dtype"], "fp8")],
    facts=dict(weight_bytes=bytes_of("weights"), kv_bytes=bytes_of("kv_dtype")),
    keys=("heads", "k", "nope", "weights", "dtype", "kv_dtype"),
    axes=("q_len", "batch", "tokens"),
    dense=lambda s: dict(_n=s["heads"] * (s["nope"] + MLA.rope), page_size=PAGE_SIZE),
    tuned=False,
    promises=PROMISES,
)
