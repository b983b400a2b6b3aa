"""Block-scaled e4m3 matrices and their product, in PyTorch."""

import torch
from torch import Tensor

from ..cache.layout import GROUP
from ..cache.scaled import E4M3, quantized
from ..invariance import matmul


def default_dtype(x: Tensor) -> torch.dtype:
    """Of the result."""
    return torch.float16 if x.dtype == torch.float16 else torch.bfloat16


def dequantized(codes: Tensor, scales: Tensor, block_rows: int = GROUP) -> Tensor:
    """In float32. A scale covers `block_rows` rows and 128 columns, or what is left of them."""
    rows, columns = codes.shape
    spread = scales.detach().repeat_interleave(block_rows, 0)[:rows].repeat_interleave(GROUP, 1)[:, :columns]
    return codes.detach().view(E4M3).float().mul_(spread)


def rounded_activations(x: Tensor, x_scale: Tensor | None, ue8m0: bool) -> Tensor:
    """The float32 values that the product sees."""
    codes, scales = quantized(x, ue8m0) if x_scale is None else (x, x_scale)
    return dequantized(codes, scales, 1)


def reference(
    ue8m0: bool,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor | None,
    out: Tensor,
    batch_invariant: bool = False,
) -> None:
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        out.copy_(matmul(rounded_activations(x, x_scale, ue8m0), dequantized(weight, weight_scale).T, batch_invariant))
