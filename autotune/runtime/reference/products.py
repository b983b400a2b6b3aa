"""The projections, and the absorb products."""

import torch
from torch import Tensor

from .codes import dequantized, quantized


def matmul(x: Tensor, weight: Tensor, batch_invariant: bool) -> Tensor:
    """x[..., M, K] @ weight. A CPU's order of summing follows M and alignment, so an invariant row is copied out."""
    if not (batch_invariant and x.numel() and weight.numel()):
        return x @ weight
    return torch.cat([row.clone(memory_format=torch.contiguous_format) @ weight for row in x.split(1, -2)], -2)


def gemm(x: Tensor, weight: Tensor, out: Tensor, batch_invariant: bool) -> None:
    out.copy_(matmul(x.float(), weight.float().T, batch_invariant))


def absorb(x: Tensor, weight: Tensor, out: Tensor, batch_invariant: bool) -> None:
    out.copy_(matmul(x.transpose(0, 1).float(), weight.float(), batch_invariant).transpose(0, 1))


def rounded_activations(x: Tensor, x_scale: Tensor | None, ue8m0: bool) -> Tensor:
    """The float32 values that the product sees."""
    codes, scales = quantized(x, ue8m0) if x_scale is None else (x, x_scale)
    return dequantized(codes, scales, 1)


def fp8_gemm(
    x: Tensor, weight: Tensor, weight_scale: Tensor, x_scale: Tensor | None, ue8m0: bool, out: Tensor,
    batch_invariant: bool = False,
) -> None:  # fmt: skip
    gemm(rounded_activations(x, x_scale, ue8m0), dequantized(weight, weight_scale), out, batch_invariant)
