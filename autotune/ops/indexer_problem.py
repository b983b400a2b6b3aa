"""What the inputs and the tolerance of the ragged and the paged logits share."""

import torch
from torch import Tensor

from ..runtime.formats import INDEX
from ..runtime.reference.codes import E4M3
from ..runtime.reference.indexer import as_floats

# Of |q| * |k|. Hopper adds e4m3 products in about 14 bits, cutting off the rest, and the heads' errors are independent.
PRODUCT_NOISE = 2**-10


def codes(device: str, *sizes: int) -> Tensor:
    return torch.randn(*sizes, INDEX.width, dtype=torch.bfloat16, device=device).mul_(100).clamp_(-448, 448).to(E4M3)


def scales(device: str, *sizes: int) -> Tensor:
    return torch.rand(sizes, device=device).add_(0.25).mul_(0.01)


def queries(device: str, *sizes: int) -> dict[str, Tensor]:
    return {"q": codes(device, *sizes), "weights": torch.randn(sizes, device=device).mul_(0.01)}


def tolerance(q: Tensor, weights: Tensor, keys: Tensor, key_scales: Tensor) -> Tensor:
    """[T, L], for the arguments of `logits_of`."""
    norm = torch.linalg.vector_norm
    rows, columns = norm(weights * norm(as_floats(q), dim=-1), dim=-1), norm(as_floats(keys), dim=-1) * key_scales
    return torch.outer(PRODUCT_NOISE * rows, columns.abs().nan_to_num_())
