"""The shapes of the QKV-A projection."""

from ...runtime.ops.qkv_a_gemm import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, up_to

# Dense where tiles change and we can beat cuBLAS. The top one is always tuned, because larger calls clamp to it.
TOKENS = (
    1, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 288, 320, 384, 448, 512, 560, 640, 768, 896,
    1024, 16384,
)  # fmt: skip
QUICK_TOKENS = (8, 16, 64, 128, 16384)


def keys_for(deployment: Deployment) -> list[Shape]:
    """Every rank holds the whole weight, so the tensor-parallel size changes nothing."""
    sizes = deployment.projections.get("qkv_a")
    return [{"n": sizes[0], "k": sizes[1], "dtype": deployment.dtype}] if sizes else []


def further_keys(deployment: Deployment) -> list[Shape]:
    """MLALayer sends its other projections here too."""
    sizes = deployment.projections | deployment.index_projections
    return [{"n": n, "k": k, "dtype": deployment.dtype} for n, k in sizes.values()]


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    return [{"m": m} for m in up_to(QUICK_TOKENS if scope.quick else TOKENS, scope.most_tokens)]


def traffic(shape: Shape) -> int:
    return int(2 * (shape["n"] * shape["k"] + shape["m"] * (shape["k"] + shape["n"])))


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    further_keys=further_keys,
    grid=grid,
    flops=lambda shape: int(2 * shape["m"] * shape["n"] * shape["k"]),
    traffic=traffic,
    baseline="cuBLAS",
)
