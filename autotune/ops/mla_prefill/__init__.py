"""The shapes of expanded MLA attention."""

import math
from collections.abc import Mapping

from ...runtime.formats import MLA
from ...runtime.ops.mla_prefill import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to
from .lengths import timed_lengths

HEADS = 16
# For each q_len, its batches. Larger calls clamp to the last q_len, and to the last batch of each.
BATCHES = {128: (1, 8, 64), 512: (1, 4, 32), 1024: (1, 2, 16), 2048: (1, 8), 4096: (1, 4), 16384: (1, 4)}
QUICK_BATCHES = {1024: (1, 16), 4096: (1, 4)}
RAGGED_BATCH, RAGGED_Q_LEN, ODD_HEADS = 37, 300, 5
# Chunks over a context: a few jobs, which are all split, and a little over a wave, whose last ones are.
CHUNKS = (
    {"heads": ODD_HEADS, "batch": 3, "q_len": 200, "kv_len": 3300, "tokens": 500},
    {"heads": 47, "batch": 1, "q_len": 380, "kv_len": 2500, "tokens": 380},
)


def keys_for(deployment: Deployment) -> list[Shape]:
    """A cache is widened before it is expanded, so its dtype changes nothing."""
    model, dtype = deployment.model, deployment.dtype
    widths = {"head_dim": model.qk_nope_head_dim + model.qk_rope_head_dim, "v_head_dim": model.v_head_dim}
    form = {**widths, "dtype": dtype, "kv_dtype": dtype}
    return [{"heads": deployment.heads, **form}] if model.qk_rope_head_dim == MLA.rope and form in OP.forms else []


def implied(given: Shape) -> Shape:
    """Sequences of equal length, with no earlier keys."""
    lengths = {"kv_len": given["q_len"]} if "q_len" in given else {}
    return lengths | ({"tokens": given["batch"] * given["q_len"]} if lengths and "batch" in given else {})


def uneven(batch: int, q_len: int) -> Shape:
    """A server's batch, whose lengths are spread up to its bound."""
    return {"batch": batch, "q_len": q_len, "kv_len": q_len, "tokens": q_len + (batch - 1) * ((q_len + 1) // 2)}


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """Any other q_len gets the batches of the next usual one."""
    usual = QUICK_BATCHES if scope.quick else BATCHES
    q_lens = [fixed["q_len"]] if "q_len" in fixed else up_to(list(usual), scope.max_len)
    points = [
        {"heads": HEADS, **uneven(fixed.get("batch", batch), q_len)}
        for q_len in q_lens
        for batch in up_to(usual[min((top for top in usual if top >= q_len), default=max(usual))], scope.max_batch)
    ]
    return [point for point in points if not flaw({**point, **fixed})]


def at_axes(shape: Shape, values: Mapping[str, int]) -> Shape:
    """Keeps as many of the heads as divide the pairs."""
    heads = math.gcd(shape["heads"], values["pairs"])
    return {**shape, "heads": heads, **uneven(values["pairs"] // heads, values["q_len"])}


def also_serves(shape: Shape) -> list[Shape]:
    """Larger batches clamp to a row, and it serves any context."""
    ragged = {"heads": ODD_HEADS, **uneven(RAGGED_BATCH, min(shape["q_len"], RAGGED_Q_LEN))}
    return [{**shape, **sizes} for sizes in (ragged, *CHUNKS)]


def flops(shape: Shape) -> int:
    pairs = sum(new * keys - new * (new - 1) // 2 for new, keys in timed_lengths(shape))
    return int(2 * shape["heads"] * pairs * (shape["head_dim"] + shape["v_head_dim"]))


def flaw(shape: Shape) -> str | None:
    if shape.get("kv_len", math.inf) < shape.get("q_len", 0):
        return "kv_len counts the new tokens too. Give at least q_len."
    if {"batch", "q_len", "tokens"} <= shape.keys():
        least, most = shape["q_len"] + shape["batch"] - 1, shape["q_len"] * shape["batch"]
        if not least <= shape["tokens"] <= most:
            return f"tokens counts the whole batch, whose longest sequence has q_len. Give from {least} to {most}."
    return None


def traffic(shape: Shape) -> int:
    call = OP.dense_call(**shape)
    inputs = call.tokens * call.head_dim + call.keys * (call.head_dim + call.v_head_dim)
    return int(call.heads * (call.kv_bytes * inputs + 2 * call.tokens * call.v_head_dim))


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    flops=flops,
    traffic=traffic,
    baseline="portable",
    grid=grid,
    at_axes=at_axes,
    family=lambda form: (form["head_dim"], form["kv_dtype"] == "fp8"),
    implied=implied,
    also_serves=also_serves,
    has_library=False,
    use=Use.PREFILL,
    flaw=flaw,
)
