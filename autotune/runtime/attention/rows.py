"""The queries and the outputs of a call, whatever dimensions lead to their rows."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS
from ..cache.layout import LATENT, ROPE, WIDTH
from ..tensors import require_no_self_overlap, require_tensor

Pair = Tensor | tuple[Tensor, Tensor]  # whole rows, or their RoPE channels apart
Query = Pair
QUERY_PARTS = f"{LATENT} and {ROPE} wide"


def pair_parts(name: str, value: Any, parts: str) -> tuple[Tensor, Tensor | None]:
    """The joined tensor and None, or the two parts of a pair."""
    if isinstance(value, Tensor):
        return value, None
    is_list = isinstance(value, (tuple, list))
    if is_list and len(value) == 2 and isinstance(value[0], Tensor) and isinstance(value[1], Tensor):
        return value[0], value[1]
    found = f"({', '.join(type(part).__name__ for part in value)})" if is_list else type(value).__name__
    raise TypeError(f"{name} must be a torch.Tensor, or a pair of them that are {parts}, not {found}")


def query_parts(q: Any) -> tuple[Tensor, Tensor | None]:
    return pair_parts("q", q, QUERY_PARTS)


def check_query(q: Tensor, q_rope: Tensor | None, rows: tuple[str, ...]) -> None:
    if q_rope is None:
        require_tensor("q", q, ACTIVATIONS, q.device, (*rows, WIDTH))
    else:
        require_tensor("q[0]", q, ACTIVATIONS, q.device, (*rows, LATENT))
        require_tensor("q[1]", q_rope, [q.dtype], q.device, (*q.shape[:-1], ROPE))


def outputs_for(
    q: Tensor, out: Tensor | None, lse: Tensor | None, width: int = LATENT, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return (
        q.new_empty((*rows, width), dtype=dtype) if out is None else out,
        q.new_empty(rows, dtype=torch.float32) if lse is None else lse,
    )


def check_outputs(q: Tensor, out: Tensor, lse: Tensor, width: int = LATENT, dtype: torch.dtype | None = None) -> None:
    require_tensor("out", out, [dtype or q.dtype], q.device, (*q.shape[:-1], width))
    require_tensor("lse", lse, [torch.float32], q.device, q.shape[:-1], any_strides=True)
    require_no_self_overlap("out", out)
    require_no_self_overlap("lse", lse)
