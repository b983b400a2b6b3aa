"""The shapes of the projections of a checkpoint with block-fp8 weights."""

from ...runtime.formats import GROUP
from ...runtime.ops.fp8_block_gemm import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to

TOKENS = (8, 16, 32, 64, 128, 256, 512, 1024, 4096, 16384)  # larger calls clamp to the top one
QUICK_TOKENS = (16, 128, 16384)


def keys_for(deployment: Deployment) -> list[Shape]:
    """A rank's rows of q_b and kv_b start where their first block does, so some ranks can have more than others.

    The layer gives index_q_b only codes.
    """
    dtype = deployment.dtype
    sizes = dict.fromkeys(
        (n + (rank * n % GROUP if name.endswith("_b") else 0), k, "fp8" if name == "index_q_b" else dtype)
        for name, (n, k) in (deployment.projections | deployment.index_projections).items()
        if name != "index_kw"
        for rank in range(deployment.tp if deployment.fp8_weights else 0)
    )
    return [{"n": n, "k": k, "dtype": dtype, "x_dtype": x_dtype} for n, k, x_dtype in sizes]


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    return [{"m": m} for m in up_to(QUICK_TOKENS if scope.quick else TOKENS, scope.most_tokens)]


def traffic(shape: Shape) -> int:
    return int(shape["n"] * shape["k"] + shape["m"] * (OP.form_facts(shape)["x_bytes"] * shape["k"] + 2 * shape["n"]))


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    grid=grid,
    flops=lambda shape: int(shape["m"] * shape["n"] * shape["k"]),  # half, as e4m3 has twice the floor's rate
    traffic=traffic,
    baseline="portable",
    family=lambda form: form["x_dtype"] == "fp8",
    inherits_from_all=lambda form: form["x_dtype"] == "fp8",  # it is the same product, with less to do before it
    has_library=False,
    use=Use.FP8_WEIGHTS,
)
