from ..declare import Described, Flag, In, Op, Out, Pair, Real, Scale, Size, bytes_of, least
from ..formats import MLA
from ..promises import offsets_ascend
from ..scalars import checked_scale
from ..signature import MAX_POSITIONS, Shape
from ..symbols import Number, each_run

VALUE_WIDTHS = {192: 128, 256: 256}  # for each width of the queries and keys that has kernels

OFFSETS = offsets_ascend("mla_prefill", "cu_seqlens_q or cu_seqlens_k", "q or k")


def score_scale(c: Described) -> Number:
    """It includes the scales of q and k that the host knows."""
    if c.kv_bytes > 1:
        return c.softmax_scale
    return each_run(checked_scale, "softmax_scale * q_scale * k_scale", c.softmax_scale * c.q_factor * c.k_factor)


def dense(shape: Shape) -> Shape:
    """The longest sequence has q_len queries and kv_len keys, and each has the same number of earlier keys."""
    batch, q_len = shape.get("batch", 1), shape["q_len"]
    tokens, kv_len = shape.get("tokens") or batch * q_len, max(shape.get("kv_len", 0), q_len)
    return dict(batch=batch, kv_len=kv_len, tokens=tokens, _tokens=tokens, _keys=tokens + batch * (kv_len - q_len))


OP = Op(
    "mla_prefill",
    doc="""Attends packed q [Tq, H, D] to k [Tk, H, D] and v [Tk, H, Dv]. Gives out [Tq, H, Dv] and lse [Tq, H].

    `k` may be the pair of [Tk, H, D - 64] and the shared [Tk, 64]. The causal mask aligns to each sequence's end.
    `max_seqlen_q` only picks the kernel. e4m3 inputs need the three scales, and give bf16. A row that sees no key
    gives 0 and -inf, and one that is in no sequence is not written. No gradient is recorded.
    """,
    arguments=dict(
        q=In("kv_dtype", "_tokens heads head_dim", "q_token_stride q_head_stride", aligned=True),
        k=Pair(
            "kv_dtype", "_keys heads head_dim", "k_token_stride k_head_stride", aligned=True,
            rope=In("kv_dtype", f"_keys {MLA.rope} | _keys 1 {MLA.rope}", "rope_token_stride"),
        ),
        v=In("kv_dtype", "_keys heads v_head_dim", "v_token_stride v_head_stride", aligned=True),
        cu_seqlens_q=In("int32", "batch+1"),
        cu_seqlens_k=In("int32", "batch+1"),
        max_seqlen_q=Size(called="q_len"),  # it picks a row, and no kernel may rely on it
        softmax_scale=Real(),
        causal=Flag(True),
        q_scale=Scale(of="q"),
        k_scale=Scale(of="q"),
        v_scale=Scale(of="q"),
        out=Out("dtype", "_tokens heads v_head_dim", "out_token_stride out_head_stride", aligned=True),
        lse=Out("fp32", "_tokens heads", "lse_token_stride lse_head_stride"),
    ),
    derived=dict(
        pairs=lambda c: c.heads * c.batch,
        tokens=lambda c: least(c._tokens, MAX_POSITIONS),
        keys=lambda c: least(c._keys, MAX_POSITIONS),
        rope_head_stride=lambda c: 0 if c._is_pair else c.k_head_stride,
        has_q_scale=lambda c: c.q_scale is not None,  # on the device
        has_k_scale=lambda c: c.k_scale is not None,
        has_v_scale=lambda c: c.v_scale is not None,
    ),
    floats=dict(softmax_scale=score_scale, v_factor=lambda c: c.v_factor),
    forms=[
        {"head_dim": head_dim, "v_head_dim": v_head_dim, "dtype": dtype, "kv_dtype": kv_dtype}
        for head_dim, v_head_dim in VALUE_WIDTHS.items()
        for dtype, kv_dtype in (("bf16", "bf16"), ("fp16", "fp16"), ("bf16", "fp8"))
    ],
    facts=dict(kv_bytes=bytes_of("kv_dtype")),
    keys=("head_dim", "v_head_dim", "dtype", "kv_dtype"),
    axes=("q_len", "pairs"),
    sizes=("heads", "batch", "q_len", "kv_len", "tokens"),
    dense=dense,
    promises=(OFFSETS,),
    needs="tokens keys pairs",
    reference="prefill.prefill",
)  # fmt: skip
