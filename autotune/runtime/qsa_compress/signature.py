"""How calls of qsa_compress are told apart."""

from typing import NamedTuple

from ..qsa.promises import COMPRESSING
from ..qsa.sizes import HEAD_DIM, MAX_SIZE, RATIO
from ..signature import Signature


class Call(NamedTuple):
    tokens: int
    batch: int
    head_dim: int
    dtype: str
    ratio: int
    longest: int  # the bound on a length
    slots: int  # of the ring
    raw_stride: int = 0  # strides are in elements
    keys_batch_stride: int = 0
    keys_stride: int = 0
    ring_batch_stride: int = 0
    ring_stride: int = 0
    wide_weight: bool = False  # norm_weight is float32
    pairs: int = 0  # of channels that RoPE turns
    cos_batch_stride: int = 0
    cos_stride: int = 0
    sin_batch_stride: int = 0
    sin_stride: int = 0


def dense_call(
    *, tokens: int, batch: int = 1, head_dim: int = HEAD_DIM, ratio: int = RATIO, dtype: str = "bf16"
) -> Call:
    """No plan's choices depend on the strides, so they are left out."""
    return Call(tokens, batch, head_dim, dtype, ratio, MAX_SIZE, ratio)


SIGNATURE = Signature(
    name="qsa_compress",
    keys=("head_dim", "ratio", "dtype"),
    axes=("tokens", "batch"),
    compiled=("dtype",),
    tensors={
        **dict.fromkeys(("raw_k", "block_keys"), "dtype"),
        **dict.fromkeys(("cu_seqlens", "seq_lens"), "int32"),
        "norm_weight": "dtype",
        **dict.fromkeys(("cos", "sin"), "fp32"),
        "recent_keys": "dtype",
    },
    variables=Call._fields,
    dense_call=dense_call,
    scalars=("eps",),
    tuned=False,
    promises=COMPRESSING,
)
