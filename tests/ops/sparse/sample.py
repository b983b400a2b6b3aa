"""The tuned sparse operations, and their variants."""

from tests.covering import space_of

OPS = ("indexer_logits", "paged_indexer_logits", "topk_indices", "sparse_mla", "sparse_gqa")
SPACES = {op: space_of(op) for op in OPS}
VARIANTS = [(op, name) for op, space in SPACES.items() for name in space.variants if not name.endswith("_invariant")]
