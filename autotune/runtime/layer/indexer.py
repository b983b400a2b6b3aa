"""The tensors of a sparse layer's indexer. Every rank holds them whole."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..cache.layout import INDEX_WIDTH
from .config import Config
from .weights import Checkpoint, Matrix


class IndexWeights(NamedTuple):
    index_q: Tensor  # wq_b, 16-bit or e4m3 as the other matrices are
    index_q_scale: Tensor | None
    index_kw: Tensor  # wk on top of weights_proj, always in 16 bits, so that one product serves both
    index_norm: Tensor  # float32: k_norm's weight on top of its bias


def read_indexer(config: Config, checkpoint: Checkpoint, dtype: torch.dtype) -> IndexWeights | None:
    """None for a dense layer, and for one that shares another's selection."""
    sparse = config.sparse
    if not sparse or (sparse.may_share and not any(name.startswith("indexer.") for name in checkpoint.left)):
        return None
    q = checkpoint.matrix("indexer.wq_b", sparse.heads * INDEX_WIDTH, config.q_rank)
    k = checkpoint.matrix("indexer.wk", INDEX_WIDTH, config.hidden)
    weights = checkpoint.matrix("indexer.weights_proj", sparse.heads, config.hidden)
    norm = [checkpoint.take(f"indexer.k_norm.{name}", (INDEX_WIDTH,)).float() for name in ("weight", "bias")]
    kw, _ = Matrix(k.real()).on_top_of(weights).kept(dtype)
    return IndexWeights(*q.kept(dtype), kw, torch.stack(norm))
