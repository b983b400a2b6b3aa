"""How calls of mla_prefill are told apart."""

from typing import NamedTuple

from ..cache.layout import ROPE
from ..promises import offsets_ascend
from ..signature import Shape, Signature

VALUE_WIDTHS = {192: 128, 256: 256}  # for each width of the queries and keys that has kernels

OFFSETS = offsets_ascend("mla_prefill", "cu_seqlens_q or cu_seqlens_k", "q or k")


class Call(NamedTuple):
    heads: int
    batch: int
    q_len: int  # the caller's bound on a sequence's queries. It picks a row, and no kernel may rely on it.
    pairs: int  # heads * batch
    tokens: int  # rows of q
    keys: int  # rows of k and v, at least 1
    head_dim: int
    v_head_dim: int
    dtype: str  # of the output
    kv_dtype: str  # of q, k and v
    kv_bytes: int
    causal: bool
    aligned: bool  # every row of q, k, v and out starts on 16 bytes
    has_q_scale: bool  # on the device. Otherwise its pointer is null.
    has_k_scale: bool
    has_v_scale: bool
    rope_offset: int  # where the RoPE channels start in a row of k_rope, which is k itself unless K came as a pair
    q_token_stride: int  # strides are in elements
    q_head_stride: int
    k_token_stride: int
    k_head_stride: int
    rope_token_stride: int
    rope_head_stride: int  # 0 where the heads share it
    v_token_stride: int
    v_head_stride: int
    out_token_stride: int
    out_head_stride: int
    lse_token_stride: int
    lse_head_stride: int


def form_facts(form: Shape) -> dict[str, int]:
    widths = {name: form[name] for name in ("head_dim", "v_head_dim")}
    return {**widths, "kv_bytes": 1 if form["kv_dtype"] == "fp8" else 2}


def dense_call(
    *,
    heads: int,
    q_len: int,
    batch: int = 1,
    kv_len: int = 0,
    tokens: int = 0,
    head_dim: int = 192,
    v_head_dim: int = 0,
    dtype: str = "bf16",
    kv_dtype: str | None = None,
) -> Call:
    """The longest sequence has q_len queries and kv_len keys, and each has the same number of earlier keys."""
    tokens, v_head_dim = tokens or batch * q_len, v_head_dim or VALUE_WIDTHS.get(head_dim, head_dim)
    keys, kv_bytes = tokens + batch * max(kv_len - q_len, 0), 1 if kv_dtype == "fp8" else 2
    wide, narrow = (heads * head_dim, head_dim), (heads * v_head_dim, v_head_dim)
    return Call(
        heads, batch, q_len, heads * batch, tokens, keys, head_dim, v_head_dim, dtype, kv_dtype or dtype, kv_bytes,
        True, True, False, False, False, head_dim - ROPE, *wide, *wide, *wide, *narrow, *narrow, heads, 1,
    )  # fmt: skip


SIGNATURE = Signature(
    name="mla_prefill",
    keys=("head_dim", "v_head_dim", "dtype", "kv_dtype"),
    axes=("q_len", "pairs"),
    compiled=("head_dim", "v_head_dim", "dtype", "kv_dtype"),
    tensors={
        "q": "kv_dtype",
        "k": "kv_dtype",
        "k_rope": "kv_dtype",
        "v": "kv_dtype",
        "cu_seqlens_q": "int32",
        "cu_seqlens_k": "int32",
        "q_scale": "fp32",
        "k_scale": "fp32",
        "v_scale": "fp32",
        "out": "dtype",
        "lse": "fp32",
    },
    variables=Call._fields,
    dense_call=dense_call,
    sizes=("heads", "batch", "q_len", "kv_len", "tokens"),
    scalars=("softmax_scale", "v_factor"),  # the first includes the scales of q and k that the host knows
    optional=("q_scale", "k_scale", "v_scale"),
    form_facts=form_facts,
    promises=(OFFSETS,),
)
