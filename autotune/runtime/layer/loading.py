"""Checks what a caller asks of a new layer, and reads its tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..scalars import checked_scale, checked_size
from ..tensors import ACTIVATIONS
from .config import Config
from .indexer import IndexWeights, read_indexer
from .schedule import Shape
from .weights import Checkpoint, Weights, read_weights


def load(
    config: Config, weights: Mapping[str, Tensor], prefix: str, tp: int, rank: int | None, eps: float | None,
    dtype: torch.dtype | None, layer_idx: int | None,
) -> tuple[Shape, Weights, IndexWeights | None]:  # fmt: skip
    """With no `rank`, the tensors are already one rank's."""
    tp, layer_idx = checked_size("tp", tp), None if layer_idx is None else checked_size("layer_idx", layer_idx)
    if not tp or config.heads % tp:
        sizes = ", ".join(str(size) for size in range(1, min(config.heads, 256) + 1) if not config.heads % size)
        raise ValueError(
            f"tp is {tp}, which does not divide the {config.heads} num_attention_heads. Choose from: {sizes}."
        )
    if rank is not None and rank >= tp:
        raise ValueError(f"rank is {rank}, but tp is {tp}. Give a rank from 0 to {tp - 1}.")
    if dtype is not None and dtype not in ACTIVATIONS:
        raise TypeError(f"dtype must be torch.bfloat16 or torch.float16, not {dtype!r}")
    shape = Shape(
        config.heads // tp, config.nope, config.value, config.interleaved, config.ue8m0,
        eps=checked_scale("eps", config.eps if eps is None else eps),
        softmax_scale=config.softmax_scale,
        rope_factor=config.rope.factor,
    )  # fmt: skip
    checkpoint = Checkpoint(weights, prefix, config.quantization, is_shard=rank is None)
    own = read_weights(config, checkpoint, tp, rank or 0, dtype)
    indexer = read_indexer(config, checkpoint, layer_idx, own.wide_kv_b.dtype)
    checkpoint.require_all_taken("sparse" if config.sparse else "dense")
    return shape, own, indexer
