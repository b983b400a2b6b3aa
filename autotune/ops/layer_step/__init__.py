"""The shapes at which the whole layer is measured. It has no kernels of its own: a row chooses among those of others.

A row with q_len 1 is a decode step. One with SWITCH_Q_LEN holds how many new tokens are best absorbed.
"""

from dataclasses import replace

from ...runtime.cache.layout import LATENT, ROPE, WIDTH
from ...runtime.layer.signature import SIGNATURE
from ...runtime.mla_prefill.signature import VALUE_WIDTHS
from ...runtime.signature import Shape, describe
from ...workloads.models import Deployment
from .. import layer_queries, mla_decode
from ..definition import Operation, Scope, Use, up_to
from ..mla_decode.lengths import flops, mean_keys

BATCHES = (1, 8, 32)  # larger ones gain little from fusion, and get no row
SWITCH_Q_LEN, SWITCH_BOUNDS = 1024, (2048, 32768)


def keys_for(deployment: Deployment) -> list[Shape]:
    model = deployment.model
    if model.index_topk or (model.kv_lora_rank, model.qk_rope_head_dim) != (LATENT, ROPE):
        return []
    n, k = deployment.projections["qkv_a"]
    sizes = {"n": n, "k": k, "heads": deployment.heads, "nope": model.qk_nope_head_dim, "value": model.v_head_dim}
    weights = "fp8" if deployment.fp8_weights else deployment.dtype
    key = {**sizes, "weights": weights, "dtype": deployment.dtype, "kv_dtype": deployment.kv_dtype}
    return [] if flaw(key) else [key]


def further_keys(deployment: Deployment) -> list[Shape]:
    """A model keeps its rows for every tensor-parallel size, as it does those of its operations."""
    heads = deployment.model.num_attention_heads
    return [
        key for tp in range(1, min(heads, 128) + 1) if not heads % tp for key in keys_for(replace(deployment, tp=tp))
    ]


def flaw(shape: Shape) -> str | None:
    if VALUE_WIDTHS.get(shape["nope"] + ROPE) != shape["value"] or shape["n"] < WIDTH or (shape["n"] | shape["k"]) % 8:
        return "MLALayer serves no model of those sizes. Give --model instead."
    if shape.get("batch", 1) > (BATCHES[-1] if shape.get("q_len", 1) == 1 else 1):
        return f"batch is at most {BATCHES[-1]}, and 1 where q_len is not. Give a smaller one."
    if shape.get("q_len", 1) not in (1, SWITCH_Q_LEN) or shape.get("kv_len", SWITCH_Q_LEN) < shape.get("q_len", 1):
        return (
            f"q_len is 1 for a decode step, or {SWITCH_Q_LEN} for the switch of forms, and at most kv_len. Give either."
        )
    return None


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    bounds = mla_decode.BOUNDS[-1:] if scope.quick else up_to(mla_decode.BOUNDS, scope.max_len)
    decode = [{"q_len": 1, "batch": b, "kv_len": kv} for b in up_to(BATCHES, scope.max_batch) for kv in bounds]
    switches = [{"q_len": SWITCH_Q_LEN, "batch": 1, "kv_len": kv} for kv in SWITCH_BOUNDS[scope.quick :]]
    shapes = [*decode, *switches]
    return [
        shape
        for shape in shapes
        if shape["q_len"] == fixed.get("q_len", shape["q_len"]) and not flaw({**shape, **fixed})
    ]


def weight_count(shape: Shape) -> int:
    q_rank, heads, nope, value = shape["n"] - WIDTH, shape["heads"], shape["nope"], shape["value"]
    per_head = (nope + ROPE) * (q_rank or shape["k"]) + (nope + value) * LATENT + value * shape["k"]
    return int(shape["n"] * shape["k"] + heads * per_head)


def traffic(shape: Shape) -> int:
    """The weights and the keys."""
    facts = layer_queries.OPERATION.facts(shape)
    absorbers = shape["heads"] * (shape["nope"] + shape["value"]) * LATENT  # 16-bit whatever the weights are
    weights = facts["weight_bytes"] * (weight_count(shape) - absorbers) + 2 * absorbers
    return int(weights + facts["kv_bytes"] * WIDTH * mean_keys(shape))


OPERATION = Operation(
    signature=SIGNATURE,
    keys_for=keys_for,
    further_keys=further_keys,
    forms=layer_queries.OPERATION.forms,
    flops=lambda shape: int(2 * shape["batch"] * shape["q_len"] * weight_count(shape) + flops(shape)),
    traffic=traffic,
    baseline="unfused",
    grid=grid,
    family=describe,
    use=Use.LAYER,
    flaw=flaw,
)
