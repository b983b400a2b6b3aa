"""How calls of qsa_scores are told apart."""

from typing import NamedTuple

from ..qsa.promises import SCORING
from ..qsa.sizes import HEAD_DIM, HEADS, RATIO, ROTARY_PAIRS
from ..signature import Signature


class Call(NamedTuple):
    q_len: int  # the mean tokens of a request, rounded up
    batch: int
    kv_len: int  # the host's bound on a length, in tokens
    heads: int
    head_dim: int
    dtype: str
    ratio: int
    longest: int  # that block_keys and cos hold, which is at least kv_len
    tokens: int  # all of q's
    first_row: int  # the outputs are for `rows` tokens from this one on
    rows: int
    aligned: bool  # every row of q, the keys, the weight and the tables starts and ends on 16 bytes; 8 divides `pairs`
    q_token_stride: int  # strides are in elements
    q_head_stride: int
    keys_batch_stride: int
    keys_stride: int
    out_stride: int
    wide_weight: bool  # norm_weight is float32
    pairs: int  # of channels that RoPE turns
    cos_batch_stride: int
    cos_stride: int
    sin_batch_stride: int
    sin_stride: int


def usual_pairs(head_dim: int) -> int:
    return min(ROTARY_PAIRS, head_dim // 16 * 8) or head_dim // 2


def dense_call(
    *, batch: int, kv_len: int, q_len: int = 1, heads: int = HEADS, head_dim: int = HEAD_DIM, dtype: str = "bf16"
) -> Call:
    tokens, blocks, pairs = batch * q_len, kv_len // RATIO, usual_pairs(head_dim)
    return Call(
        q_len, batch, kv_len, heads, head_dim, dtype, RATIO, kv_len, tokens, 0, tokens, head_dim % 8 == pairs % 8 == 0,
        heads * head_dim, head_dim, blocks * head_dim, head_dim, blocks, False, pairs, 0, pairs, 0, pairs,
    )  # fmt: skip


SIGNATURE = Signature(
    name="qsa_scores",
    keys=("head_dim", "dtype"),
    axes=("heads", "q_len", "batch", "kv_len"),
    compiled=("dtype",),
    tensors={
        **dict.fromkeys(("q", "block_keys"), "dtype"),
        **dict.fromkeys(("cu_seqlens", "seq_lens"), "int32"),
        "norm_weight": "dtype",
        **dict.fromkeys(("cos", "sin", "out"), "fp32"),
        **dict.fromkeys(("ends", "lengths"), "int32"),
    },
    variables=Call._fields,
    dense_call=dense_call,
    scalars=("eps",),
    promises=SCORING,
)
