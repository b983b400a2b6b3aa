"""The lengths of the requests that a shape of Qwen's scores is timed with."""

from ...runtime.ops._qsa import RATIO
from ...runtime.signature import Shape
from ..mla_decode.lengths import TURNS, timed_lengths
from ..paged_indexer_logits import as_decode
from ..typical_lengths import LENGTHS


def request_lengths(shape: Shape, turn: int) -> list[int]:
    """Requests are full, unless the shape names lengths. Then they have those of DeepSeek's indexer."""
    return timed_lengths(as_decode(shape), turn) if LENGTHS in shape else [shape["kv_len"]] * shape["batch"]


def mean_blocks(shape: Shape, back: int = 0) -> int:
    """Those that the requests of the mean timed call had finished, `back` tokens before their ends."""
    lengths = (length for turn in range(TURNS) for length in request_lengths(shape, turn))
    return sum(max(length - back, 0) // RATIO for length in lengths) // TURNS
