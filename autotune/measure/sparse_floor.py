"""The least that a call of a sparse layer must read and multiply."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..ops.mla_decode.lengths import FLOPS_PER_PAIR
from ..runtime.formats import INDEX, MLA
from ..workloads.layer import LayerCall
from . import floor
from .layer_problem import key_bytes


class Phase(NamedTuple):
    """Each needs the results of the one before."""

    traffic: int
    flops: int  # 16-bit ones, and half of those in e4m3


def _pairs(q_len: int, length: int, most: int) -> int:
    """Of a new token and a key that it sees, where none sees more than `most`."""

    def from_start(tokens: int) -> int:
        growing = min(tokens, most)
        return growing * (growing + 1) // 2 + (tokens - growing) * most

    return from_start(length) - from_start(length - q_len)


def phases(call: LayerCall, lengths: Sequence[int]) -> list[Phase]:
    """The projections, the indexer's scores, and attention. A sequence's tokens may all pick the same rows."""
    own, model, q_len = call.deployment, call.deployment.model, call.q_len
    topk, index_heads, tokens = model.index_topk or 0, model.index_n_heads or 0, len(lengths) * q_len
    sizes = {**own.projections, "index_q": own.index_projections["index_q"]}
    weight_bytes = (1 if own.fp8_weights else 2) * sum(map(math.prod, sizes.values()))
    weight_bytes += 2 * math.prod(own.index_projections["index_kw"])
    expanded_width = model.qk_nope_head_dim + model.v_head_dim

    def head_flops(length: int) -> int:
        """In the cheaper form. The projections have counted the new tokens' kv_b."""
        expanded = (length - q_len) * MLA.latent * expanded_width
        expanded += _pairs(q_len, length, length) * (expanded_width + MLA.rope)
        return min(2 * expanded, _pairs(q_len, length, topk) * FLOPS_PER_PAIR)

    scored, picked = sum(_pairs(q_len, n, n) for n in lengths), sum(min(n, topk) for n in lengths)
    return [
        Phase(weight_bytes + 2 * tokens * model.hidden_size, tokens * weight_bytes),
        Phase(sum(lengths) * INDEX.row, scored * index_heads * INDEX.width),
        Phase(picked * key_bytes(call), own.heads * sum(map(head_flops, lengths))),
    ]


def traffic(work: Sequence[Phase]) -> int:
    return sum(phase.traffic for phase in work)


def floor_us(work: Sequence[Phase], bytes_per_us: float) -> float:
    return sum(max(phase.traffic / bytes_per_us, floor.compute_floor_us(phase.flops)) for phase in work)
