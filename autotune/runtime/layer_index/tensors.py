"""What layer_index reads and writes, in the order of its plan's arguments.

paged_indexer_logits takes sequences with equally many tokens. So each sequence's new tokens are cut into groups of
`span` rows, the last of which ends with the sequence, and each group is scored as a sequence of its own. The groups of
sequence b start at (cu_seqlens[b] + b * (span - 1)) // span. That leaves room for all, and needs no running sum. With
a span of 1, row t is token t. With any other, the last group is empty.
"""

from typing import NamedTuple

from torch import Tensor

MAX_SPAN = 64  # the kernel plans a group in one step
SPAN_STEP = 4  # the most tokens that share a key's load in paged_indexer_logits


class Inputs(NamedTuple):
    q: Tensor  # [T, heads * 128], contiguous: the product with wq_b
    kw: Tensor  # [T, 128 + heads], contiguous: the products with wk and weights_proj
    norm: Tensor  # float32 [2, 128]: k_norm's weight and its bias
    turns: Tensor  # these three are from layer_prepare's absorbed plan
    places: Tensor
    lengths: Tensor
    cu_seqlens: Tensor
    block_table: Tensor


class Outputs(NamedTuple):
    keys: Tensor  # [T, 128], for append_indexer_k. Those of padding hold junk.
    slots: Tensor  # [T], with -1 for padding
    rows: Tensor  # [T]: each token's row among the groups'. Padding gets the last.
    codes: Tensor  # [groups, span, heads, 128]. A row with no token holds junk, here and in `weights`.
    weights: Tensor  # [groups, span, heads], with the queries' scales in them
    group_table: Tensor  # [groups, pages], as far as each length needs it
    group_lengths: Tensor  # [groups]
    ends: Tensor  # [groups, span]: the keys that each row sees, which for a row with no token are none
    seq_ids: Tensor  # [groups, span]: its row of group_table


def groups_for(tokens: int, batch: int, q_len: int) -> tuple[int, int]:
    """Their number and their span. That is at most the mean of the new tokens, so at most half the rows are spare."""
    span = max(min(q_len, tokens // batch, MAX_SPAN), 1)
    if span > SPAN_STEP:
        span -= span % SPAN_STEP
    return (tokens + batch * (span - 1)) // span + (span > 1), span
