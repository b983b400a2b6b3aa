"""The queries and the outputs of a call, whatever dimensions lead to their rows."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS
from ..cache.layout import LATENT, ROPE, WIDTH
from ..tensors import require_no_self_overlap, require_tensor

Query = Tensor | tuple[Tensor, Tensor]


def query_parts(q: Any) -> tuple[Tensor, Tensor | None]:
    """The joined query and None, or the two parts of a pair."""
    if isinstance(q, Tensor):
        return q, None
    if isinstance(q, (tuple, list)) and len(q) == 2 and isinstance(q[0], Tensor) and isinstance(q[1], Tensor):
        return q[0], q[1]
    found = f"({', '.join(type(part).__name__ for part in q)})" if isinstance(q, (tuple, list)) else type(q).__name__
    raise TypeError(f"q must be a torch.Tensor, or a pair of them that are {LATENT} and {ROPE} wide, not {found}")


def check_query(q: Tensor, q_rope: Tensor | None, rows: tuple[str, ...]) -> None:
    if q_rope is None:
        require_tensor("q", q, ACTIVATIONS, q.device, (*rows, WIDTH))
    else:
        require_tensor("q[0]", q, ACTIVATIONS, q.device, (*rows, LATENT))
        require_tensor("q[1]", q_rope, [q.dtype], q.device, (*q.shape[:-1], ROPE))


def outputs_for(q: Tensor, out: Tensor | None, lse: Tensor | None, width: int = LATENT) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return (
        q.new_empty((*rows, width)) if out is None else out,
        q.new_empty(rows, dtype=torch.float32) if lse is None else lse,
    )


def check_outputs(q: Tensor, out: Tensor, lse: Tensor, width: int = LATENT) -> None:
    require_tensor("out", out, [q.dtype], q.device, (*q.shape[:-1], width))
    require_tensor("lse", lse, [torch.float32], q.device, q.shape[:-1], any_strides=True)
    require_no_self_overlap("out", out)
    require_no_self_overlap("lse", lse)
