from ..declare import CACHED, Cache, In, Op, Scale, bytes_of, cdiv, most
from ..formats import FORMATS, PAGE_SIZE
from ..promises import slots_exist
from ..symbols import either

SLOTS = slots_exist("append_mla", "kv_cache")

# For a kernel that also runs on an empty cache, to report that it has no room.
ANY_CACHE = dict(
    page_size=lambda c: most(c._page_size, 1),
    pages=lambda c: either(c._page_size, c._pages, 0),
    holds_scales=lambda c: c._format.holds_scales,
    scale_on_device=lambda c: c.kv_scale is not None,
)

OP = Op(
    "append_mla",
    doc="""Stores latent [T, 512] and k_rope [T, 64] as rows of kv_cache [pages, page_size, 576].

    Token t goes to slot `slots[t]`, which is page * page_size + offset. One whose slot is negative is skipped,
    and each other needs a slot of its own in the cache. An e4m3 cache needs `kv_scale`, and stores
    clamp(x / kv_scale, -448, 448) rounded to nearest even. A uint8 cache that is 656 wide holds its own scales.
    """,
    arguments=dict(
        latent=In("dtype", "tokens _latent", "latent_stride", aligned=True),
        k_rope=In("dtype", "tokens _rope", "rope_stride", aligned=True),
        kv_cache=Cache(dims="_pages _page_size _row", formats=FORMATS, is_written=True),
        slots=In("int32", "tokens"),
        kv_scale=Scale(of="kv_cache"),
    ),
    derived=ANY_CACHE,
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("page_size", "dtype", "kv_dtype"),
    axes=("tokens",),
    defaults=dict(page_size=PAGE_SIZE),
    dense=lambda s: dict(_page_size=s["page_size"], _pages=cdiv(s["tokens"], max(s["page_size"], 1))),
    tuned=False,
    promises=(SLOTS,),
    needs="tokens",
    reference="caches.append",
)
