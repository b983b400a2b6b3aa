"""How many scores of each row a shape of top-k is timed with."""

from ...runtime.signature import Shape
from ..mla_decode.lengths import TURNS, timed_lengths
from ..paged_indexer_logits import BATCHES, as_decode
from ..typical_lengths import LENGTHS, MIXED

MOST_DECODES = 1024  # tokens of a step, with their drafts
LONE_ROW = 131072
MOST_SCORES = 1 << 28  # if every row were as long as the longest


def timed_ends(shape: Shape, turn: int) -> list[int]:
    """Rows are full, unless the shape names lengths. Then they have those of the paged logits, which feed them.

    More tokens than the largest batch of those share its sequences. More than any decode has are a prefill, so in the
    last turn they are all of the longest sequence. A lone row's time follows its length most, so its last is longer.
    """
    tokens, width = shape["tokens"], shape["kv_len"]
    if LENGTHS not in shape:
        return [width] * tokens
    is_last = turn % TURNS == TURNS - 1
    if tokens == 1 and is_last and shape[LENGTHS] == MIXED:
        return [min(LONE_ROW, width)]
    sequences = {"batch": min(tokens, BATCHES[-1]), "q_len": 1, "kv_len": min(width, -(-MOST_SCORES // tokens))}
    lengths = timed_lengths(as_decode({**shape, **sequences}), turn)
    if tokens > MOST_DECODES and is_last:
        return [max(lengths)] * tokens
    return [lengths[token * len(lengths) // tokens] for token in range(tokens)]


def mean_scores(shape: Shape) -> int:
    """That the mean timed call reads. A row with no choice to make is not read."""
    return sum(end for turn in range(TURNS) for end in timed_ends(shape, turn) if end > shape["k"]) // TURNS
