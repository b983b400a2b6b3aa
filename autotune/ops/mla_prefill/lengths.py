"""The sequences of a shape, as (queries, keys): plain ones to time, and awkward ones for the gate."""

import math
import random

from ...runtime.signature import Shape

Lengths = list[tuple[int, int]]

MAX_SCORES = 1 << 28  # of the gate's longest sequence, over all heads. It keeps the float32 answer quick.
AWKWARD = (0, 1, 63, 64, 65, 127, 128, 129, 257)
MOST_OTHERS = 48  # more sequences than a warp looks at in one step
LONG_CONTEXT = 1000  # the gate never leaves out one of this many keys, since kernels may split it
# Earlier keys in all, where the context is shorter. More would run the kernel that splits, and not the timed one.
MOST_EARLIER = 700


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
    context = shape["kv_len"] - shape["q_len"]
    is_long = context >= LONG_CONTEXT
    keys = min(longest + (context if is_long else random.choice([0, context, 77])), 2 * affordable)
    lengths, earlier = [(longest, keys)], (0, 0, 130, *[keys // 2, keys // 5] * is_long)
    left, spare = shape["tokens"] - longest, MAX_SCORES if is_long else max(MOST_EARLIER + longest - keys, 0)
    for _ in range(min(shape["batch"] + 3, MOST_OTHERS)):
        queries = min(random.choice([*AWKWARD, random.randint(0, 400)]), shape["q_len"], left)
        keys = min(random.choice([*(queries + more for more in earlier), random.choice(AWKWARD)]), queries + spare)
        lengths.append((queries, keys))
        left, spare = left - queries, spare + queries - keys
    return random.sample(lengths, len(lengths))
