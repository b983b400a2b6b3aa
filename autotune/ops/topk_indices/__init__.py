"""The shapes of top-k."""

from ...runtime.ops.topk_indices import OP
from ...runtime.signature import Shape
from ...workloads.models import Deployment
from ..definition import Operation, Scope, Use, up_to
from ..qsa_scores import CONTEXTS

TOKENS, QUICK_TOKENS = (1, 8, 32, 64, 256, 4096), (1, 64, 4096)
LENGTHS, QUICK_LENGTHS = (8192, 32768, 131072, 1 << 20), (32768,)
MAX_SCORES, MOST_TOKENS_OF_THE_LONGEST = 1 << 27, 8


def keys_for(deployment: Deployment) -> list[Shape]:
    """Qwen's indexer picks among blocks of `ratio` tokens, which only `grid` needs to know."""
    model = deployment.model
    if model.indexer_budget and (ratio := model.indexer_compress_ratio):
        return [{"k": model.indexer_budget // ratio, "ratio": ratio}]
    return [{"k": model.index_topk}] if model.index_topk else []


def grid(fixed: Shape, scope: Scope) -> list[Shape]:
    """A prefill has many tokens whatever the batch is, and they get the top row."""
    shapes: list[Shape] = []
    ratio = fixed.get("ratio")
    longest = scope.max_len and -(-scope.max_len // (ratio or 1))
    usual_tokens = up_to(QUICK_TOKENS if scope.quick else TOKENS, scope.most_tokens)
    for tokens in [fixed["tokens"]] if "tokens" in fixed else usual_tokens:
        usual = QUICK_LENGTHS if scope.quick else LENGTHS if tokens <= MOST_TOKENS_OF_THE_LONGEST else LENGTHS[:-1]
        if ratio:
            usual = tuple(-(-context // ratio) for context in (CONTEXTS[-1:] if scope.quick else CONTEXTS))
        lengths = [length for length in usual if tokens * length <= MAX_SCORES] or usual[:1]
        shapes += [{"tokens": tokens, "kv_len": length} for length in up_to(lengths, longest)]
    return shapes


OPERATION = Operation(
    signature=OP,
    keys_for=keys_for,
    traffic=lambda shape: int(4 * shape["tokens"] * (shape["kv_len"] + shape["k"])),
    baseline="portable",
    grid=grid,
    has_library=False,
    use=Use.SPARSE,
)
