"""The shapes of the indexer's logits in decode."""

import itertools

from ...runtime.formats import PAGE_SIZE
from ...runtime.ops.paged_indexer_logits import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to
from ..indexer_shapes import FLOPS_PER_PAIR, HEADS, heads_for, logits_traffic
from ..mla_decode.lengths import UNBOUNDED, mean_keys

Q_LENS, BATCHES = (1, 2, 4), (1, 8, 64)
BOUNDS = (32768, UNBOUNDED)
OTHER_PAGE_SIZE, RAGGED_BATCH = 12, 12
RAGGED_TOKENS = 1024  # each has a row of logits as wide as the bound
MOST_KEYS = 1 << 23  # of a call that is timed on a user's lengths: 1.1 GB


def keys_for(deployment: Deployment) -> list[Shape]:
    return [{**heads, "page_size": deployment.page_size} for heads in heads_for(deployment)]


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """Only single query tokens get a row for a tight bound."""
    q_lens = [fixed["q_len"]] if "q_len" in fixed else sorted({scope.q_len, *(Q_LENS[:1] if scope.quick else Q_LENS)})
    return [
        {"heads": heads, "q_len": q_len, "batch": batch, "kv_len": bound}
        for heads, q_len, batch in itertools.product(HEADS, q_lens, up_to(BATCHES, scope.max_batch))
        for bound in (BOUNDS if q_len == 1 and not scope.quick else BOUNDS[-1:])
    ]


def as_decode(shape: Shape) -> Shape:
    """The shape of mla_decode whose lengths this one is timed with. A key costs far less here, so it has one head."""
    return {**shape, "heads": 1, "most_keys": MOST_KEYS}


def also_serves(shape: Shape) -> list[Shape]:
    page_size = OTHER_PAGE_SIZE if shape["page_size"] == PAGE_SIZE else shape["page_size"]
    batch = max(min(RAGGED_BATCH, RAGGED_TOKENS // shape["q_len"]), 1)
    return [{**shape, "q_len": shape["q_len"] + 3, "batch": batch, "page_size": page_size}]


def traffic(shape: Shape) -> int:
    keys = mean_keys(as_decode(shape))
    return logits_traffic(shape["heads"] * shape["q_len"] * shape["batch"], keys, shape["q_len"] * keys)


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    flops=lambda shape: int(shape["heads"] * shape["q_len"] * mean_keys(as_decode(shape)) * FLOPS_PER_PAIR),
    traffic=traffic,
    baseline="portable",
    grid=grid,
    also_serves=also_serves,
    has_library=False,
    use=Use.SPARSE,
    any_length_from=UNBOUNDED,
)
