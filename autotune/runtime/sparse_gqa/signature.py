"""How calls of sparse_gqa are told apart."""

from typing import NamedTuple

from ..promises import lengths_fit
from ..signature import MAX_POSITIONS, Shape, Signature

HEAD_DIMS = (256, 128, 64)
LISTED = 2051  # Qwen's 512 blocks of four tokens, and a tail of up to three
CONTEXT = 8192

LENGTHS = lengths_fit("sparse_gqa", "the caches hold")


class Call(NamedTuple):
    heads: int
    kv_heads: int
    batch: int
    q_len: int
    group: int  # heads // kv_heads. Head h reads KV head h // group
    pairs: int  # batch * kv_heads
    k: int  # entries in a row of indices, at least 1
    capacity: int  # at least 1, and the bound on a length
    head_dim: int
    dtype: str
    kv_dtype: str
    kv_bytes: int  # 1 for int8. Otherwise both scales are null, and their strides are 0
    aligned: bool  # every row of q, out, the caches and the scales starts on 16 bytes. Indices keep only 4
    # Token s sees the indices from 0 up to length - q_len + s. Otherwise seq_lens is null, and it sees the whole cache.
    has_lengths: bool
    q_batch_stride: int  # strides are in elements
    q_token_stride: int
    q_head_stride: int
    k_batch_stride: int
    k_head_stride: int
    k_slot_stride: int
    v_batch_stride: int
    v_head_stride: int
    v_slot_stride: int
    indices_batch_stride: int
    indices_token_stride: int
    k_scale_stride: int
    v_scale_stride: int
    out_batch_stride: int
    out_token_stride: int
    out_head_stride: int
    lse_batch_stride: int
    lse_token_stride: int
    lse_head_stride: int


def form_facts(form: Shape) -> dict[str, int]:
    return {"head_dim": form["head_dim"], "kv_bytes": 1 if form["kv_dtype"] == "int8" else 2}


def picks(k: int) -> int:
    """How many entries of a timed list are in use: its whole blocks of four."""
    return k - k % 4 or k


def dense_call(
    *,
    heads: int,
    kv_heads: int,
    batch: int,
    q_len: int = 1,
    head_dim: int = HEAD_DIMS[0],
    k: int = LISTED,
    dtype: str = "bf16",
    kv_dtype: str | None = None,
) -> Call:
    """Its capacity is that of the timed caches."""
    capacity, kv_dtype = max(CONTEXT, q_len, 4 * picks(k)), kv_dtype or dtype
    kv_bytes = form_facts({"head_dim": head_dim, "kv_dtype": kv_dtype})["kv_bytes"]
    rows, lse = ((q_len * heads * width, heads * width, width) for width in (head_dim, 1))
    cache, scale = (kv_heads * capacity * head_dim, capacity * head_dim, head_dim), head_dim if kv_bytes == 1 else 0
    return Call(
        heads, kv_heads, batch, q_len, heads // max(kv_heads, 1), batch * kv_heads, k, capacity,
        head_dim, dtype, kv_dtype, kv_bytes, True, True,
        *rows, *cache, *cache, q_len * k, k, scale, scale, *rows, *lse,
    )  # fmt: skip


SIGNATURE = Signature(
    name="sparse_gqa",
    keys=("head_dim", "k", "dtype", "kv_dtype"),
    axes=("group", "q_len", "pairs"),
    compiled=("head_dim", "dtype", "kv_dtype"),
    tensors={
        "q": "dtype",
        "k_cache": "kv_dtype",
        "v_cache": "kv_dtype",
        "indices": "int32",
        "k_scale": "fp32",
        "v_scale": "fp32",
        "seq_lens": "int32",
        "out": "dtype",
        "lse": "fp32",
    },
    variables=Call._fields,
    dense_call=dense_call,
    sizes=("heads", "kv_heads", "batch", "q_len"),
    scalars=("softmax_scale",),
    optional=("k_scale", "v_scale", "seq_lens"),
    lenders={"k": LISTED},
    form_facts=form_facts,
    narrow_cache="int8",
    open_sizes={"capacity": MAX_POSITIONS},
    promises=(LENGTHS,),
)
