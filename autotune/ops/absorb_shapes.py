"""The shapes of the absorb products."""

from collections.abc import Callable

from ..runtime.declare import Op
from ..runtime.signature import Shape
from ..workloads.models import Deployment, Model
from .definition import Operation, Scope

# A kernel that was tuned for many heads leaves SMs idle with few, so each power of two has rows.
HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
TOKENS = (1, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256)
QUICK_HEADS, QUICK_TOKENS = (16, 128), (8, 64)
# Larger calls clamp to the top row, so it lies at this many tokens times heads, where the search leaves only cuBLAS.
TOP_ROWS = 32768


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    usual_heads, usual_tokens = (QUICK_HEADS, QUICK_TOKENS) if scope.quick else (HEADS, TOKENS)
    last = next((tokens for tokens in usual_tokens if tokens >= (scope.most_tokens or TOP_ROWS)), TOP_ROWS)
    shapes: list[Shape] = []
    for heads in [fixed["heads"]] if "heads" in fixed else usual_heads:
        below = [tokens for tokens in usual_tokens if tokens <= last and 2 * heads * tokens <= TOP_ROWS]
        shapes += [{"heads": heads, "tokens": tokens} for tokens in (*below, -(-TOP_ROWS // heads))]
    return shapes


def traffic(shape: Shape) -> int:
    return int(2 * shape["heads"] * (shape["k"] * shape["n"] + shape["tokens"] * (shape["k"] + shape["n"])))


def operation(product: Op, widths: Callable[[Model], tuple[int, int]]) -> Operation:
    """`widths` gives a model's k and n. The other layout and dtype inherit each row."""

    def keys_for(deployment: Deployment) -> list[Shape]:
        if not deployment.model.is_mla:
            return []
        k, n = widths(deployment.model)
        return [{"heads": deployment.heads, "k": k, "n": n, **product.forms[0], "dtype": deployment.dtype}]

    return Operation(
        signature=product,
        keys_for=keys_for,
        grid=grid,
        flops=lambda shape: int(2 * shape["heads"] * shape["tokens"] * shape["k"] * shape["n"]),
        traffic=traffic,
        baseline="torch.bmm",
    )
