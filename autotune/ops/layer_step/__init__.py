"""The shapes at which the whole layer is measured. It has no kernels of its own: a row chooses among those of others.

A row is a decode step, or else a switch, which holds how many new tokens are best absorbed.
"""

import itertools
from dataclasses import replace

from ...runtime.formats import MLA
from ...runtime.layer.signature import SIGNATURE, Call
from ...runtime.ops.mla_prefill import VALUE_WIDTHS
from ...runtime.signature import Shape, describe
from ...workloads.models import Deployment
from .. import mla_decode
from ..definition import Operation, Scope, Use, up_to
from ..mla_decode.lengths import UNBOUNDED, flops, mean_keys

BATCHES = (1, 8, 32)  # larger ones gain little from fusion, and get no row
MOST_TOKENS = 256  # of a step in the usual grid
LONE_PREFILL, SWITCH_BOUNDS = {"q_len": 1024, "batch": 1}, (2048, 32768)


def keys_for(deployment: Deployment) -> list[Shape]:
    model = deployment.model
    if model.index_topk or (model.kv_lora_rank, model.qk_rope_head_dim) != (MLA.latent, MLA.rope):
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
    if (
        VALUE_WIDTHS.get(shape["nope"] + MLA.rope) != shape["value"]
        or shape["n"] < MLA.width
        or (shape["n"] | shape["k"]) % 8
    ):
        return "MLALayer serves no model of those sizes. Give --model instead."
    if shape.get("batch", 1) > BATCHES[-1]:
        return f"batch is at most {BATCHES[-1]}. Give a smaller one."
    if "kv_len" in shape and shape["kv_len"] < shape.get("q_len", 1):
        return f"kv_len is {shape['kv_len']}, but it counts the new tokens too. Give at least {shape['q_len']}."
    return None


def asks_for_switch(shape: Shape) -> bool:
    """For the tuner, which has no variant to go by yet."""
    return LONE_PREFILL.items() <= shape.items()


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """A q_len that is asked for by name keeps its least batch, however many tokens that makes."""
    q_lens = [fixed["q_len"]] if "q_len" in fixed else [1, scope.q_len]
    batches = [fixed["batch"]] if "batch" in fixed else up_to(BATCHES, scope.max_batch)
    bounds = mla_decode.BOUNDS[-1:] if scope.quick else up_to(mla_decode.BOUNDS, scope.max_len)
    decode = [
        {"q_len": q_len, "batch": batch, "kv_len": max(bound, q_len)}
        for q_len, batch, bound in itertools.product(q_lens, batches, bounds)
        if batch * q_len <= MOST_TOKENS or ("q_len" in fixed and batch == batches[0])
    ]
    shapes = [shape for shape in decode if not asks_for_switch(shape)]
    if asks_for_switch({**LONE_PREFILL, **fixed}):
        shapes += [{**LONE_PREFILL, "kv_len": bound} for bound in SWITCH_BOUNDS[scope.quick :]]
    return [shape for shape in shapes if not flaw({**shape, **fixed})]


def weight_count(shape: Shape) -> int:
    q_rank, heads, nope, value = shape["n"] - MLA.width, shape["heads"], shape["nope"], shape["value"]
    per_head = (nope + MLA.rope) * (q_rank or shape["k"]) + (nope + value) * MLA.latent + value * shape["k"]
    return int(shape["n"] * shape["k"] + heads * per_head)


def traffic(shape: Shape) -> int:
    """The weights and the keys."""
    facts = SIGNATURE.form_facts(shape)
    absorbers = shape["heads"] * (shape["nope"] + shape["value"]) * MLA.latent  # 16-bit whatever the weights are
    weights = facts["weight_bytes"] * (weight_count(shape) - absorbers) + 2 * absorbers
    return int(weights + facts["kv_bytes"] * MLA.width * mean_keys(shape))


OPERATION = Operation(
    signature=replace(SIGNATURE, dense_call=lambda **shape: Call._make(shape[name] for name in Call._fields)),
    keys_for=keys_for,
    further_keys=further_keys,
    flops=lambda shape: int(2 * shape["batch"] * shape["q_len"] * weight_count(shape) + flops(shape)),
    traffic=traffic,
    baseline="unfused",
    grid=grid,
    family=describe,
    use=Use.LAYER,
    any_length_from=UNBOUNDED,
    flaw=flaw,
)
