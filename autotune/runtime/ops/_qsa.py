"""What the operations of Qwen's indexer share: their usual sizes, their limits and most of their inputs."""

from typing import NamedTuple

from ..declare import Described, In, Real, Size, least
from ..promises import Promise, lengths_fit, offsets_ascend
from ..scalars import checked_eps

HEADS, HEAD_DIM, ROTARY_PAIRS = 4, 128, 32
RATIO, BUDGET, EPS = 4, 2048, 1e-6

MAX_HEAD_DIM = 256  # a kernel holds a whole head in one tile
MAX_SIZE = 1 << 29  # of a length, a budget and a ratio: kernels add a few of them in 32 bits


class Promises(NamedTuple):
    offsets: Promise
    lengths: Promise


_SCORERS = "qsa_select or qsa_scores"
COMPRESSING = Promises(
    offsets_ascend("qsa_compress", "cu_seqlens", "raw_k"), lengths_fit("qsa_compress", "block_keys or cos holds")
)
SCORING = Promises(
    offsets_ascend(_SCORERS, "cu_seqlens", "q"), lengths_fit(_SCORERS, "max_seq_len, or than block_keys or cos holds")
)

KEYS = "batch _blocks head_dim", "keys_batch_stride keys_stride"
TABLE = "batch _positions pairs | _positions pairs"  # of the channels that RoPE turns
LIMITS = dict(tokens=(0, MAX_SIZE), head_dim=(1, MAX_HEAD_DIM), ratio=(1, MAX_SIZE))
DERIVED = dict(
    # The greatest length that has room for its finished blocks, and an angle for each token.
    longest=lambda c: least(least((c._blocks + 1) * c.ratio - 1, c._positions), MAX_SIZE),
    wide_weight=lambda c: c.norm_weight.dtype == "fp32",
)


def shared_arguments(aligned: bool) -> dict[str, In | Size | Real]:
    return dict(
        cu_seqlens=In("int32", "batch+1"),
        seq_lens=In("int32", "batch"),
        norm_weight=In("dtype", "head_dim", also="fp32", aligned=aligned),
        cos=In("fp32", TABLE, "cos_batch_stride cos_stride", aligned=aligned),
        sin=In("fp32", TABLE, "sin_batch_stride sin_stride", aligned=aligned),
        ratio=Size(RATIO),
        eps=Real(EPS, checked_eps),
    )


def check_tables(c: Described) -> None:
    if len(c.sin.shape) != len(c.cos.shape):
        raise ValueError(f"sin must be {list(c.cos.shape)} like cos, but its shape is {list(c.sin.shape)}")
    if 2 * c.pairs > c.head_dim:
        raise ValueError(
            f"cos has {c.pairs} angles a position, but a head has only {c.head_dim // 2} pairs of channels. "
            "Pass the first half of a table that holds each angle twice."
        )
