"""What callers of Qwen's indexer promise. Nothing here needs torch."""

from typing import NamedTuple

from ..promises import Promise, lengths_fit, offsets_ascend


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
