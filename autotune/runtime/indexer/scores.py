"""The indexer's formula in float32 PyTorch, and the checks of its queries."""

import torch
from torch import Tensor

from ..cache.checks import FP8_CACHES
from ..cache.layout import INDEX_WIDTH
from ..cache.scaled import E4M3
from ..tensors import require_no_self_overlap, require_tensor

MAX_PRODUCTS = 1 << 26  # held at once
MAX_COLUMNS = 10**9 - 1  # kernels count keys in 30 bits


def as_floats(codes: Tensor) -> Tensor:
    return codes.detach().view(E4M3).float()


def logits_of(q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor) -> Tensor:
    """[T, heads, 128], [T, heads], [L, 128] and [L] give [T, L]. `q` and `keys` are e4m3."""
    return float_logits(as_floats(q), weights, as_floats(keys)).mul_(scales.detach())


def float_logits(q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
    step = max(1, MAX_PRODUCTS // max(q.shape[1] * len(keys), 1))
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        parts = zip(q.split(step), weights.split(step), strict=True)
        return torch.cat([(own[:, None] @ (queries @ keys.T).relu_())[:, 0] for queries, own in parts])


def check_queries(q: Tensor, leading: tuple[str, ...]) -> None:
    require_tensor("q", q, FP8_CACHES, q.device, (*leading, "heads", INDEX_WIDTH))
    if not q.shape[-2]:
        raise ValueError(f"q must have at least one head, but its shape is {list(q.shape)}")


def check_columns(name: str, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise ValueError(f"{name} asks for {columns} columns of logits. Keep it to {MAX_COLUMNS}.")


def check_output(out: Tensor, q: Tensor, columns: int) -> None:
    require_tensor("out", out, [torch.float32], q.device, (q.shape[:-2].numel(), columns))
    require_no_self_overlap("out", out)
