"""The sequences of a shape, as (queries, keys): plain ones to time, and awkward ones for the gate."""

import math
import random

from ...runtime.signature import Shape

Lengths = list[tuple[int, int]]

MAX_SCORES = 1 << 28  # of the gate's longest sequence, over all heads. It keeps the float32 answer quick.
AWKWARD = (0, 1, 63, 64, 65, 127, 128, 129, 257)
MOST_OTHERS = 48  # more sequences than a warp looks at in one step


def timed_lengths(shape: Shape) -> Lengths:
    """One sequence has q_len queries, and the others lie evenly round their mean, in an order that never changes."""
    others, longest = shape["batch"] - 1, shape["q_len"]
    mean, spare = divmod(shape["tokens"] - longest, others) if others else (longest, 0)
    reach = max(min(mean - 1, longest - mean - 1), 0)
    spread = [math.trunc(reach * (2 * i + 1 - others) / others) for i in range(others)]
    lengths = [longest, *(mean + (i < spare) + offset for i, offset in enumerate(spread))]
    random.Random(0).shuffle(lengths)
    return [(length, length + shape["kv_len"] - longest) for length in lengths]


def gate_lengths(shape: Shape) -> Lengths:
    """One sequence is as long as is affordable. Others have earlier keys, too few keys, or none.

    They may leave some of the shape's tokens in no sequence.
    """
    affordable = math.isqrt(MAX_SCORES // shape["heads"]) or 1
    longest = min(shape["q_len"], affordable)
    longest -= random.randint(0, min(longest // 4, 70))
    lengths = [(longest, min(longest + random.choice([0, shape["kv_len"] - shape["q_len"], 77]), 2 * affordable))]
    left = shape["tokens"] - longest
    for _ in range(min(shape["batch"] + 3, MOST_OTHERS)):
        queries = min(random.choice([*AWKWARD, random.randint(0, 400)]), shape["q_len"], left)
        lengths.append((queries, random.choice([queries, queries, queries + 130, random.choice(AWKWARD)])))
        left -= queries
    return random.sample(lengths, len(lengths))
