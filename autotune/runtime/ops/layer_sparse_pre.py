"""A sparse layer's fused step from its query products to the indexer's logits. It also writes both caches."""

from ..declare import CACHED, Cache, Described, Flag, In, InOut, Op, Out, Size, bytes_of
from ..formats import INDEX, MLA, MLA_SCALED, PAGE_SIZE, TOP_K
from ..layer import SPARSE_FUSED
from ..layer.promises import PROMISES
from .layer_queries import ABSORBING


def indexes(c: Described) -> bool:
    return c.index_q is not None


OP = Op(
    "layer_sparse_pre",
    doc="""As `layer_gen_pre` in a call that is settled. Each row of q then needs a list in `picks`.

    With a `selection`, it copies those from there. Otherwise it makes the indexer's `codes` and `weights` from
    `index_q` and from the `parts` of `layer_index_norm`, and caches the indexer's keys. A sequence of at most `topk`
    keys needs no logits, and gets the length 0.

    `picks` and `attended` have a spare last row, which gets padding and NaN. That is the place of a token that a broken
    promise voids. `list_rows` is `places` with the spare row for -1.
    """,
    arguments=dict(
        x=In("dtype", "tokens heads _head_width", "x_stride"),
        **ABSORBING | dict(kv_cache=Cache(formats=(MLA, MLA_SCALED), is_written=True)),
        selection=In("int32", "tokens topk", "selection_stride", optional=True),
        index_q=In("dtype", f"tokens _index_heads {INDEX.width}", "index_q_stride", optional=True),
        parts=In("fp32", "tokens _part_count _part_width", optional=True),
        index_norm=In("fp32", f"2 {INDEX.width}", optional=True),
        index_cache=InOut("fp8", "pages _page_bytes", "index_page_stride", optional=True),
        topk=Size(),
        index_interleaved=Flag(),
        hadamard=Flag(),
        ue8m0=Flag(),
        codes=Out("fp8", f"batch q_len index_heads {INDEX.width}", when=indexes),
        weights=Out("fp32", "batch q_len index_heads", when=indexes),
        ends=Out("int32", "rows"),
        seq_ids=Out("int32", "rows"),
        list_rows=Out("int32", "tokens"),
        picks=Out("int32", "_with_spare topk"),
        attended=Out("dtype", "_with_spare heads _latent"),
    ),
    derived=dict(
        rows=lambda c: c.batch * c.q_len,
        _with_spare=lambda c: c.rows + 1,
        head_rows=lambda c: c.heads * c.rows,
        index_heads=lambda c: c._index_heads if indexes(c) else 0,
        part_count=lambda c: c._part_count if indexes(c) else 0,
        part_width=lambda c: c._part_width if indexes(c) else 0,
    ),
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("heads", "nope", "dtype", "kv_dtype"),
    axes=("q_len", "batch", "tokens"),
    dense=lambda s: dict(_head_width=s["nope"] + MLA.rope, page_size=PAGE_SIZE, topk=TOP_K),
    tuned=False,
    brings=SPARSE_FUSED,
    promises=PROMISES,
)
