"""The shapes of sparse MLA."""

import itertools

from ...runtime.formats import MLA, MLA_SCALED
from ...runtime.ops.sparse_mla import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to
from ..mla_decode.lengths import FLOPS_PER_PAIR
from .sequences import timed_sequences

HEADS = (16, 32, 64, 128)
TOKENS, QUICK_TOKENS = (1, 8, 32, 128, 1024), (1, 32, 1024)
ODD_K, ODD_TOKENS = 333, 7


def keys_for(deployment: Deployment) -> list[Shape]:
    model = deployment.model
    if not model.index_topk or (model.kv_lora_rank, model.qk_rope_head_dim) != (MLA.latent, MLA.rope):
        return []
    return [{"k": model.index_topk, **{name: getattr(deployment, name) for name in ("heads", *OP.compiled)}}]


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """A prefill has many tokens whatever the batch is, and they get the top row."""
    sizes = itertools.product(HEADS, up_to(QUICK_TOKENS if scope.quick else TOKENS, scope.most_tokens))
    return [{"heads": heads, "tokens": tokens} for heads, tokens in sizes]


def traffic(shape: Shape) -> int:
    tokens, k, key_bytes = shape["tokens"], shape["k"], MLA_SCALED.row if shape["kv_dtype"] == "fp8" else 2 * MLA.width
    sequences, spread = timed_sequences(tokens)
    return int(
        min(tokens, sequences * spread) * k * key_bytes
        + tokens * (2 * shape["heads"] * (MLA.width + MLA.latent) + 4 * k)
    )


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    flops=lambda shape: int(shape["tokens"] * shape["heads"] * shape["k"] * FLOPS_PER_PAIR),
    traffic=traffic,
    baseline="portable",
    grid=grid,
    family=lambda form: form["kv_dtype"] == "fp8",
    also_serves=lambda shape: [{**shape, "k": ODD_K, "tokens": ODD_TOKENS}],
    has_library=False,
    use=Use.SPARSE,
)
