"""The layer's fused step from the absorbed queries to the heads. The rows of layer_step choose among its kernels."""

from ..declare import CACHED, Cache, In, Op, Out, Real, Scale, Size, bytes_of
from ..formats import MLA, MLA_FP8, PAGE_SIZE
from ..layer.promises import LENGTHS

OP = Op(
    "layer_attend",
    doc="""Attends q [B, 1, H, 512] with its rotary part, and takes the result through w_uv [H, V, 512].

    Row cu_seqlens[b + 1] - 1 of out [tokens, H, V] is that of sequence b, if it has a token. Any other row gets zeros.
    """,
    arguments=dict(
        q=In("dtype", "batch 1 heads _latent", "q_batch_stride _ q_head_stride"),
        q_rope=In("dtype", "batch 1 heads _rope", "rope_batch_stride _ rope_head_stride"),
        kv_cache=Cache(dims="_pages page_size _row", formats=(MLA, MLA_FP8), aligned=False),
        block_table=In("int32", "batch _max_pages", "table_stride"),
        seq_lens=In("int32", "batch"),
        cu_seqlens=In("int32", "batch+1"),
        w_uv=In("dtype", "heads value _latent", "w_uv_stride"),
        softmax_scale=Real(),
        kv_scale=Scale(of="kv_cache"),
        tokens=Size(),
        max_seq_len=Size(called="kv_len"),
        out=Out("dtype", "tokens heads value"),
    ),
    forms=CACHED,
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("heads", "value", "page_size", "dtype", "kv_dtype"),
    axes=("batch", "tokens", "kv_len"),
    defaults=dict(page_size=PAGE_SIZE),
    tuned=False,
    promises=(LENGTHS,),
)
