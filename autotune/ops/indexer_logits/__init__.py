"""The shapes of the indexer's logits in prefill. The timed tokens are the last of one causal sequence."""

import itertools

from ...runtime.ops.indexer_logits import OP
from ...runtime.signature import Shape
from ..definition import Operation, Scope, Use
from ..indexer_shapes import FLOPS_PER_PAIR, HEADS, heads_for, logits_traffic

TOKENS, KEYS = (32, 512, 4096), 8192


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    all_tokens = [fixed["tokens"]] if "tokens" in fixed else TOKENS[-1:] if scope.quick else TOKENS
    sizes = itertools.product(HEADS, all_tokens)
    return [{"heads": heads, "tokens": tokens, "kv_len": max(KEYS, tokens)} for heads, tokens in sizes]


def _logits(shape: Shape) -> int:
    tokens = min(shape["tokens"], shape["kv_len"])
    return int(tokens * shape["kv_len"] - tokens * (tokens - 1) // 2)


OPERATION = Operation(
    signature=OP,
    keys_for=heads_for,
    flops=lambda shape: int(shape["heads"] * _logits(shape) * FLOPS_PER_PAIR),
    traffic=lambda shape: logits_traffic(shape["heads"] * shape["tokens"], shape["kv_len"], _logits(shape)),
    baseline="portable",
    grid=grid,
    has_library=False,
    use=Use.SPARSE,
)
