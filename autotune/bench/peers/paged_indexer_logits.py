"""The peer of paged_indexer_logits."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.formats import INDEX
from . import PeerCall
from .indexer_logits import HEADS

PAGE, MOST_TOKENS = 64, 2


def deep_gemm(
    library: Any, q: Tensor, k_cache: Tensor, weights: Tensor, block_table: Tensor, seq_lens: Tensor,
    max_seq_len: int, **_: Any,
) -> PeerCall | None:  # fmt: skip
    """It takes each token's own length."""
    library.set_pdl(True)
    q_len, heads = q.shape[1:3]
    if heads not in HEADS or q_len > MOST_TOKENS or k_cache.shape[1] != PAGE * INDEX.row:
        return None
    lengths = seq_lens[:, None] + torch.arange(1 - q_len, 1, dtype=torch.int32, device=q.device)
    plan = library.get_paged_mqa_logits_metadata(lengths, PAGE, library.get_num_sms())
    arguments = q, k_cache.view(-1, PAGE, 1, INDEX.row), weights.flatten(0, 1), lengths, block_table, plan
    return lambda: library.fp8_paged_mqa_logits(*arguments, max_seq_len)
