"""In text, a row that was timed on a mix of lengths says so in place of its kv_len."""

import re

from ..ops import Operation
from ..ops.mla_decode.lengths import UNBOUNDED

MIXED_LENGTHS = ("mla_decode", "paged_indexer_logits", "layer_step")  # the operations that time such rows

# A row's shape stands alone, or follows these words. A call's own length, as in "q_len=1,kv_len=9 rounds up", does not.
_ROW_LENGTH = re.compile(r"((?:^(?=\S+$)|^at |the row )\S*\bkv_len=)(\d+)")


def with_any_length(op: Operation, text: str) -> str:
    """`text` is a row's shape, or a step of an explanation."""
    if op.name not in MIXED_LENGTHS:
        return text
    return _ROW_LENGTH.sub(lambda found: f"{found[1]}any length" if int(found[2]) >= UNBOUNDED else found[0], text)
