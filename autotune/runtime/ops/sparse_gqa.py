from ..declare import ACTIVATIONS, Described, In, Op, Out, Real, bytes_of, least, most
from ..promises import lengths_fit
from ..signature import MAX_POSITIONS

HEAD_DIMS = (256, 128, 64)
LISTED = 2051  # Qwen's 512 blocks of four tokens, and a tail of up to three
CONTEXT = 8192
ROWS, CACHE = "batch q_len heads", "batch kv_heads _capacity head_dim"

LENGTHS = lengths_fit("sparse_gqa", "the caches hold")


def picks(k: int) -> int:
    """How many entries of a timed list are in use: its whole blocks of four."""
    return k - k % 4 or k


def check(c: Described) -> None:
    if not c.kv_heads or c.heads % c.kv_heads:
        raise ValueError(
            f"the {c.kv_heads} KV heads of k_cache must divide the {c.heads} heads of q. "
            "A cache is [batch, kv_heads, capacity, head_dim], and q is [batch, q_len, heads, head_dim]."
        )


OP = Op(
    "sparse_gqa",
    doc="""Attends q [B, S, H, D] to the positions that indices [B, S, n] lists. Gives out [B, S, H, D], lse [B, S, H].

    The caches are [B, KVH, capacity, D]: in q's dtype, or int8 with float32 scales [KVH, D]. An index outside the
    cache is padding, and with `seq_lens` so is one past the token's own position, which is length - S + s. A
    repeated index counts twice. A row with no key gives 0 and -inf.
    """,
    arguments=dict(
        q=In("dtype", f"{ROWS} head_dim", "q_batch_stride q_token_stride q_head_stride", aligned=True),
        k_cache=In("kv_dtype", CACHE, "k_batch_stride k_head_stride k_slot_stride", aligned=True),
        v_cache=In("kv_dtype", CACHE, "v_batch_stride v_head_stride v_slot_stride", aligned=True),
        indices=In("int32", "batch q_len k", "indices_batch_stride indices_token_stride"),
        softmax_scale=Real(),
        k_scale=In("fp32", "kv_heads head_dim", "k_scale_stride", aligned=True, scales="k_cache"),
        v_scale=In("fp32", "kv_heads head_dim", "v_scale_stride", aligned=True, scales="k_cache"),
        seq_lens=In("int32", "batch", optional=True),
        out=Out("dtype", f"{ROWS} head_dim", "out_batch_stride out_token_stride out_head_stride", aligned=True),
        lse=Out("fp32", ROWS, "lse_batch_stride lse_token_stride lse_head_stride"),
    ),
    derived=dict(
        group=lambda c: c.heads // most(c.kv_heads, 1),  # head h reads KV head h // group
        pairs=lambda c: c.batch * c.kv_heads,
        capacity=lambda c: least(c._capacity, MAX_POSITIONS),  # the bound on a length
        has_lengths=lambda c: c.seq_lens is not None,
    ),
    check=check,
    forms=[
        {"head_dim": head_dim, **form, "kv_dtype": narrow or form["dtype"]}
        for head_dim in HEAD_DIMS
        for narrow in ("", "int8")
        for form in ACTIVATIONS
    ],
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("head_dim", "k", "dtype", "kv_dtype"),
    axes=("group", "q_len", "pairs"),
    sizes=("heads", "kv_heads", "batch", "q_len"),
    defaults=dict(q_len=1, k=LISTED),
    lenders=dict(k=LISTED),
    dense=lambda s: dict(_capacity=max(CONTEXT, s["q_len"], 4 * picks(s["k"])), seq_lens=True),  # as the timed ones
    open_sizes=dict(capacity=MAX_POSITIONS),
    promises=(LENGTHS,),
    needs=f"{ROWS} head_dim capacity k",
    reference="gqa.attend",
)
