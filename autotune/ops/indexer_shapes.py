"""What the shapes of the ragged and the paged logits share."""

from ..runtime.formats import INDEX
from ..runtime.signature import Shape
from ..workloads.models import Deployment

HEADS = (32, 64)
# Of a head and a key. e4m3 products run at twice the rate that the floor assumes, so each counts half.
FLOPS_PER_PAIR = INDEX.width


def heads_for(deployment: Deployment) -> list[Shape]:
    """Every GPU has all of the indexer's heads."""
    model = deployment.model
    is_served = model.index_topk and model.index_n_heads and model.index_head_dim == INDEX.width
    return [{"heads": model.index_n_heads}] if is_served else []


def logits_traffic(queries: int, keys: int, logits: int) -> int:
    """A query is one head of one token. It has a float32 weight, as a key has a scale."""
    return (queries + keys) * INDEX.row + 4 * logits
