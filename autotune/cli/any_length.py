"""In text, a row that was timed on a mix of lengths says so in place of its kv_len."""

import re

from ..ops import Operation
from ..runtime.signature import Shape

# A row's shape stands alone, or follows these words. A call's own length, as in "q_len=1,kv_len=9 rounds up", does not.
_ROW_LENGTH = r"((?:^(?=\S+$)|^at |the row )\S*\bkv_len=){}\b"


def with_any_length(op: Operation, row: Shape | None, text: str) -> str:
    """`text` is that row's shape, or a step of an explanation."""
    if not (row and op.is_timed_on_any_length(row)):
        return text
    return re.sub(_ROW_LENGTH.format(row["kv_len"]), r"\1any length", text)
