"""Seeded random calls of an operation, of the sizes that servers send."""

import math
from collections.abc import Callable
from random import Random
from typing import cast

from ..ops import Operation, Scope
from ..ops.mla_decode.lengths import BYTES_PER_US, FLOPS_PER_US, UNBOUNDED
from ..ops.typical_lengths import LENGTHS
from ..runtime.arguments import Out
from ..runtime.declare import Op
from ..runtime.signature import Shape
from ..runtime.views import View

MOST_TOKENS, MOST_BATCH, MOST_PREFILLS, MOST_DRAFTED = 16384, 256, 64, 8
LEAST_CHUNK, LEAST_CONTEXT, MOST_CONTEXT = 16, 512, 65536
MOST_US, MOST_RESULT_BYTES = 1500, 1 << 30  # of a call that is worth timing. The gate holds about 12 results at once.

Rounding = Callable[[int], int]


def to_a_tile(size: int) -> int:
    """Up to one of eight sizes in an octave, and past 8 to a multiple of 8. Times step up just after such sizes."""
    step = 1 if size <= 8 else 1 << max(size.bit_length() - 4, 3)
    return size + -size % step


def drawn_call(op: Operation, like: Shape, draw: Random, bound: int = UNBOUNDED, rounded: Rounding = int) -> Shape:
    """It has the key and the heads of `like`. `bound` is the model's longest context, which a graph is captured for."""

    def spread(least: int, most: int) -> int:
        return rounded(round(math.exp(draw.uniform(math.log(least), math.log(max(most, least))))))

    names = op.signature.sizes or op.signature.axes
    if op.file:
        grid = op.grid(like, Scope())
        return {**like, **{name: spread(1, max(point[name] for point in grid)) for name in names}}
    q_len = draw.choice([1, 1, 1, draw.randint(2, MOST_DRAFTED), spread(LEAST_CHUNK, MOST_TOKENS // MOST_DRAFTED)])
    tokens, batch = spread(1, MOST_TOKENS), spread(1, min(MOST_BATCH, MOST_TOKENS // q_len))
    kv_len = max(draw.choice([bound, spread(LEAST_CONTEXT, MOST_CONTEXT)]), q_len)
    if {"q_len", "tokens"} <= set(names):  # prefills of uneven lengths, some after an earlier chunk
        q_len = spread(LEAST_CHUNK, MOST_TOKENS)
        batch = draw.choice([1, spread(1, min(MOST_PREFILLS, MOST_TOKENS // q_len))])
        tokens = q_len + sum(draw.randint(1, q_len) for _ in range(batch - 1))
        kv_len = q_len + draw.choice([0, 0, spread(LEAST_CONTEXT, MOST_CONTEXT)])
    if set(names) == {"heads", "tokens", "kv_len"}:  # packed keys, among which are the tokens' own
        kv_len = max(kv_len, tokens)
    sizes = {"m": tokens, "tokens": tokens, "batch": batch, "q_len": q_len, "kv_len": kv_len}
    call = {**like, **{name: sizes[name] for name in names if name in sizes}}
    return {name: value for name, value in call.items() if name != LENGTHS or op.takes_any_length(call)}


def result_bytes(op: Operation, call: Shape) -> int:
    """Logits are allocated for the bound, however few of them are written."""
    declared = cast(Op, op.signature)
    c, results = declared.example(call), (one for one in declared.arguments.values() if isinstance(one, Out))
    return int(sum(View.dense(*one.layout(c)).memory.nbytes for one in results))


def is_worth_timing(op: Operation, call: Shape) -> bool:
    is_short = not op.flaw(call) and max(op.traffic(call) / BYTES_PER_US, op.flops(call) / FLOPS_PER_US) <= MOST_US
    return is_short and result_bytes(op, call) <= MOST_RESULT_BYTES
