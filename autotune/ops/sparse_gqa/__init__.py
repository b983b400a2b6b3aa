"""The shapes of sparse grouped-query attention."""

import math
from collections.abc import Mapping

from ...runtime.ops.sparse_gqa import HEAD_DIMS, OP, picks
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to

GROUP, KV_HEADS = 12, 2
MOST_TOKENS = 8192  # of a timed call whose q_len the grid chose
# For each q_len, its batches. Larger calls clamp to the last q_len, and to the last batch of each.
# Masked tiles take as long for part of a wave as for all of it, so the first waves have rows close together.
BATCHES = {
    1: (1, 4, 16, 64, 256),
    8: (1, 8, 64),
    **{q_len: (1, MOST_TOKENS // q_len) for q_len in (128, 256, 512, 1024, 2048)},
    MOST_TOKENS: (1,),
}
QUICK_BATCHES = {1: (1, 256), 8: (1, 64), 512: (1,), 8192: (1,)}
ODD_K, ODD_GROUP, RAGGED_BATCH, RAGGED_Q_LEN = 333, 20, 7, 300


def keys_for(deployment: Deployment) -> list[Shape]:
    model = deployment.model
    if not (model.indexer_budget and model.indexer_compress_ratio and model.head_dim in HEAD_DIMS):
        return []
    own = {name: getattr(deployment, name) for name in ("heads", "kv_heads", "dtype", "kv_dtype")}
    return [{**own, "head_dim": model.head_dim, "k": model.indexer_budget + model.indexer_compress_ratio - 1}]


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """Any other q_len gets the batches of the next usual one."""
    usual = QUICK_BATCHES if scope.quick else BATCHES
    kv_heads = fixed.get("kv_heads", math.gcd(fixed.get("heads", KV_HEADS), KV_HEADS))
    q_lens = {scope.q_len, *up_to(list(usual), scope.max_len)}
    q_lens = {q_len for q_len in q_lens if q_len == scope.q_len or q_len * fixed.get("batch", 1) <= MOST_TOKENS}
    return [
        {"heads": GROUP * kv_heads, "kv_heads": kv_heads, "batch": batch, "q_len": q_len}
        for q_len in ([fixed["q_len"]] if "q_len" in fixed else q_lens)
        for batch in up_to(next((usual[top] for top in usual if top >= q_len), (1,)), scope.max_batch)
    ]


def at_axes(shape: Shape, values: Mapping[str, int]) -> Shape:
    """Keeps as many of the KV heads as divide the pairs."""
    kv_heads = math.gcd(shape["kv_heads"], values["pairs"])
    sizes = values["group"] * kv_heads, kv_heads, values["pairs"] // kv_heads, values["q_len"]
    return {**shape, **dict(zip(OP.sizes, sizes, strict=True))}


def also_serves(shape: Shape) -> list[Shape]:
    """Other widths of list borrow a row, and larger batches and groups clamp to one."""
    other = {**shape, "k": ODD_K, "batch": RAGGED_BATCH, "q_len": min(shape["q_len"], RAGGED_Q_LEN)}
    return [other, {**other, "heads": ODD_GROUP * shape["kv_heads"]}]


def flops(shape: Shape) -> int:
    call, most = OP.dense_call(**shape), picks(shape["k"])
    lacking = max(most - (call.capacity - call.q_len + 1), 0)  # by the first token, and one fewer by each later one
    return int(4 * call.batch * call.heads * call.head_dim * (call.q_len * most - lacking * (lacking + 1) // 2))


def flaw(shape: Shape) -> str | None:
    uneven = shape.get("heads", 0) % shape.get("kv_heads", 1)
    return "kv_heads does not divide heads. Give the numbers of one GPU." if uneven else None


def traffic(shape: Shape) -> int:
    """A sequence's tokens draw their positions independently, and so share some."""
    call = OP.dense_call(**shape)
    listed = round(call.capacity * (1 - (1 - picks(call.k) / call.capacity) ** call.q_len))
    per_token = 4 * (call.heads * call.head_dim + call.k)
    return int(2 * call.kv_bytes * call.pairs * listed * call.head_dim + call.batch * call.q_len * per_token)


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    flops=flops,
    traffic=traffic,
    baseline="portable",
    grid=grid,
    at_axes=at_axes,
    family=lambda form: (form["head_dim"], form["kv_dtype"] == "int8"),
    also_serves=also_serves,
    has_library=False,
    use=Use.QWEN,
    flaw=flaw,
)
