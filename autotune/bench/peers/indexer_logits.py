"""The peer of indexer_logits."""

from typing import Any

from torch import Tensor

from . import PeerCall

HEADS = (32, 64)


def deep_gemm(
    library: Any, q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, **_: Any
) -> PeerCall | None:
    """Like ours, it is left to put junk outside a row's range."""
    library.set_pdl(True)
    if q.shape[1] not in HEADS:
        return None
    return lambda: library.fp8_mqa_logits(q, (k, k_scale), weights, starts, ends, clean_logits=False)
