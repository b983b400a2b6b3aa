"""The shapes of the scores of Qwen's indexer."""

from ...runtime.ops._qsa import HEADS, MAX_HEAD_DIM
from ...runtime.ops.qsa_scores import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to
from ..mla_decode.lengths import UNBOUNDED
from ..typical_lengths import LENGTHS, MIXED
from .lengths import mean_blocks

PREFILL = 1024  # tokens: one of qsa_select's chunks
BATCHES = {1: (1, 8, 32, 64), 8: (1, 16), 64: (1, 16), PREFILL: (1,)}  # by q_len
QUICK_BATCHES = {1: (1, 64), PREFILL: (1,)}
CONTEXTS = (32768, UNBOUNDED)
RAGGED_BATCH, RAGGED_BOUND = 7, 3001


def keys_for(deployment: Deployment) -> list[Shape]:
    """Every GPU has all of the indexer's heads."""
    heads, width = deployment.model.indexer_n_heads, deployment.model.indexer_head_dim
    is_served = heads and width and width <= MAX_HEAD_DIM
    return [{"heads": heads, "head_dim": width, "dtype": deployment.dtype}] if is_served else []


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    batches, q_len = QUICK_BATCHES if scope.quick else BATCHES, fixed.get("q_len")
    q_lens = [next((usual for usual in batches if usual >= q_len), PREFILL)] if q_len else list(batches)
    usual_bounds = up_to(CONTEXTS[-1:] if scope.quick else CONTEXTS, scope.max_len)
    return [
        {"heads": HEADS, "q_len": q_len, "batch": batch, "kv_len": bound}
        | ({LENGTHS: MIXED} if bound >= UNBOUNDED else {})
        for q_len in q_lens
        for batch in up_to(batches[q_len], scope.max_batch)
        for bound in ([fixed["kv_len"]] if "kv_len" in fixed else usual_bounds)
    ]


def flops(shape: Shape) -> int:
    seen = mean_blocks(shape, back=shape["q_len"] // 2)
    return int(2 * shape["q_len"] * shape["heads"] * shape["head_dim"] * seen)


def flaw(shape: Shape) -> str | None:
    too_wide = shape["head_dim"] > MAX_HEAD_DIM
    return f"qsa_scores has no kernels for that head_dim. Give up to {MAX_HEAD_DIM}." if too_wide else None


def traffic(shape: Shape) -> int:
    blocks, queries = mean_blocks(shape), shape["batch"] * shape["q_len"] * shape["heads"]
    return int(2 * (blocks + queries) * shape["head_dim"] + 4 * shape["q_len"] * blocks)


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    flops=flops,
    traffic=traffic,
    baseline="portable",
    grid=grid,
    also_serves=lambda shape: [{**shape, "q_len": 37, "batch": RAGGED_BATCH, "kv_len": RAGGED_BOUND}],
    has_library=False,
    use=Use.QWEN,
    any_length_from=UNBOUNDED,
    full_without_lengths=True,
    flaw=flaw,
)
