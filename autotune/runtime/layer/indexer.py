"""The tensors of a sparse layer's indexer. Every rank holds them whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formats import INDEX
from .config import Config
from .weights import Checkpoint, Matrix, lies_on

# wq_b and q_b_proj read the same input. Where the first lies on top of the second in memory, one product serves both.
JOINED = ("index_q", "q_b"), ("index_q_scale", "q_b_scale")


class IndexWeights(NamedTuple):
    index_q: Tensor  # wq_b, 16-bit or e4m3 as the other matrices are
    index_q_scale: Tensor | None
    index_kw: Tensor  # wk on top of weights_proj, always in 16 bits, so that one product serves both
    index_norm: Tensor  # float32: k_norm's weight on top of its bias


def _pairs(buffers: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """There are none if only one of the matrices is e4m3."""
    if buffers.get("index_q") is None or buffers.get("q_b") is None or buffers["index_q"].dtype != buffers["q_b"].dtype:
        return ()
    return JOINED[: 1 + (buffers["q_b_scale"] is not None)]


def are_joined(buffers: Mapping[str, Any]) -> bool:
    return bool(pairs := _pairs(buffers)) and all(lies_on(buffers[top], buffers[bottom]) for top, bottom in pairs)


def joined(buffers: Mapping[str, Any]) -> dict[str, Tensor]:
    """Copies of those buffers that lie so."""
    found: dict[str, Tensor] = {}
    for top, bottom in _pairs(buffers):
        found[top], found[bottom] = torch.cat([buffers[top], buffers[bottom]]).tensor_split([len(buffers[top])])
    return found


def _is_shared(config: Config, prefix: str, layer_idx: int | None) -> bool:
    if not (config.sparse and config.sparse.may_share):
        return False
    numbers = [int(part) for part in prefix.split(".") if part.isdecimal()] if layer_idx is None else [layer_idx]
    if len(numbers) != 1:
        raise ValueError(
            f"only some layers of this config have an indexer, and prefix={prefix!r} does not say which layer this is. "
            "Pass layer_idx, or a prefix such as 'model.layers.3.self_attn.'."
        )
    return config.sharing.is_shared(numbers[0])


def read_indexer(
    config: Config, checkpoint: Checkpoint, layer_idx: int | None, dtype: torch.dtype
) -> IndexWeights | None:
    """None for a dense layer, and for one that shares another's selection. The config decides, and not the tensors."""
    if not (sparse := config.sparse):
        return None
    if _is_shared(config, checkpoint.prefix, layer_idx):
        if name := next((name for name in checkpoint.left if name.startswith("indexer.")), None):
            raise ValueError(
                f"the layer cannot use weights[{checkpoint.prefix + name!r}]: the config makes it a shared layer, with "
                "no indexer. Check the layer's number. If it is right, leave out the tensors under 'indexer.'."
            )
        return None
    q = checkpoint.matrix("indexer.wq_b", sparse.heads * INDEX.width, config.q_rank)
    k = checkpoint.matrix("indexer.wk", INDEX.width, config.hidden)
    weights = checkpoint.matrix("indexer.weights_proj", sparse.heads, config.hidden)
    norm = [checkpoint.take(f"indexer.k_norm.{name}", (INDEX.width,)).float() for name in ("weight", "bias")]
    kw, _ = checkpoint.kept_matrix(Matrix(k.real()).on_top_of(weights), dtype)
    return IndexWeights(*checkpoint.kept_matrix(q, dtype), kw, torch.stack(norm))
