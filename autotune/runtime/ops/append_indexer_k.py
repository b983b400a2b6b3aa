from ..declare import ACTIVATIONS, Flag, In, IndexCache, Op
from ..formats import INDEX, PAGE_SIZE
from ..promises import slots_exist
from .append_mla import ANY_CACHE
from .append_mla import OP as APPEND

SLOTS = slots_exist("append_indexer_k", "k_cache")

OP = Op(
    "append_indexer_k",
    doc="""Quantises k [T, 128] as `quantize_fp8` does, into k_cache [pages, page_size * 132].

    Token t goes to slot `slots[t]`, which is page * page_size + offset. One whose slot is negative is skipped,
    and each other needs a slot of its own in the cache.
    """,
    arguments=dict(
        k=In("dtype", f"tokens {INDEX.width}", "k_stride", aligned=True),
        k_cache=IndexCache(is_written=True),
        slots=In("int32", "tokens"),
        ue8m0=Flag(),
    ),
    derived={name: ANY_CACHE[name] for name in ("page_size", "pages")},
    forms=ACTIVATIONS,
    keys=("page_size", "dtype"),
    axes=("tokens",),
    defaults=dict(page_size=PAGE_SIZE),
    dense=APPEND.dense,
    tuned=False,
    promises=(SLOTS,),
    needs="tokens",
    reference="caches.append_index",
)
