"""The shapes of top-k."""

from ...runtime.ops.topk_indices import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to
from ..typical_lengths import LENGTHS, MIXED
from .lengths import mean_scores

TOKENS, QUICK_TOKENS = (1, 8, 32, 64, 256, 4096), (1, 64, 4096)
WIDTHS, QUICK_WIDTHS = (8192, 32768), (32768,)  # of the rows that are timed full
MAX_SCORES = 1 << 29
WIDEST_FULL = 131072  # of a user's shape
# A table may have full rows of this very width. These replace them, and at a lesser width would leave them wide calls.
ANY_LENGTH: Shape = {"kv_len": 1 << 20, LENGTHS: MIXED}


def keys_for(deployment: Deployment) -> list[Shape]:
    """Qwen's indexer picks among blocks of `ratio` tokens, which only `grid` needs to know."""
    model = deployment.model
    if model.indexer_budget and (ratio := model.indexer_compress_ratio):
        return [{"k": model.indexer_budget // ratio, "ratio": ratio}]
    return [{"k": model.index_topk}] if model.index_topk else []


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """A prefill has many tokens whatever the batch is, and they get the top row."""
    shapes: list[Shape] = []
    longest = scope.max_len and -(-scope.max_len // fixed.get("ratio", 1))
    usual_tokens = up_to(QUICK_TOKENS if scope.quick else TOKENS, scope.most_tokens)
    for tokens in [fixed["tokens"]] if "tokens" in fixed else usual_tokens:
        usual = QUICK_WIDTHS if scope.quick else WIDTHS
        widths = [width for width in usual if tokens * width <= MAX_SCORES] or usual[:1]
        for width in up_to([*widths, ANY_LENGTH["kv_len"]], longest):
            shapes.append({"tokens": tokens, **({"kv_len": width} if width in widths else ANY_LENGTH)})
    return shapes


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    traffic=lambda shape: int(4 * (mean_scores(shape) + shape["tokens"] * shape["k"])),
    baseline="portable",
    grid=grid,
    has_library=False,
    use=Use.SPARSE,
    any_length_from=WIDEST_FULL + 1,
    full_without_lengths=True,
)
