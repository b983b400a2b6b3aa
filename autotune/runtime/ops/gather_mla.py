from ..declare import CACHED, Cache, In, InOut, Op, Scale, bytes_of
from ..formats import FORMATS, PAGE_SIZE
from ..promises import Promise, offsets_ascend
from .append_mla import ANY_CACHE
from .append_mla import OP as APPEND

OFFSETS = offsets_ascend("gather_mla", "cu_seqlens", "out")
POSITIONS = Promise(
    "bad_position",
    "gather_mla got a position outside block_table, or a page outside kv_cache. Correct starts or the table.",
)

OP = Op(
    "gather_mla",
    doc="""Copies cached rows into out [T, 576], and returns it. An e4m3 cache needs `kv_scale`, and is scaled by it.

    Rows `cu_seqlens[b]` up to `cu_seqlens[b + 1]` get sequence b from position `starts[b]` on, by default 0.
    Other rows are left as they are. A uint8 cache that is 656 wide holds its own scales.
    """,
    arguments=dict(
        kv_cache=Cache(dims="_pages _page_size _row", formats=FORMATS),
        block_table=In("int32", "batch table_width", "table_stride"),
        cu_seqlens=In("int32", "batch+1"),
        starts=In("int32", "batch", optional=True),
        kv_scale=Scale(of="kv_cache"),
        out=InOut("dtype", "tokens _width", "out_stride", aligned=True, is_result=True),
    ),
    positional="kv_cache block_table cu_seqlens",
    derived=dict(ANY_CACHE, has_starts=lambda c: c.starts is not None),
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("batch", "tokens"),
    defaults=dict(batch=1, page_size=PAGE_SIZE),
    dense=lambda s: dict(cache := APPEND.dense(s), table_width=cache["_pages"]),
    tuned=False,
    promises=(OFFSETS, POSITIONS),
    needs="tokens batch",
    reference="caches.gather",
)
