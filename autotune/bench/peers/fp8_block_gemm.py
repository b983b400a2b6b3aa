"""The peer of fp8_block_gemm."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.reference.codes import quantized
from . import PeerCall


def deep_gemm(
    library: Any, x: Tensor, weight: Tensor, weight_scale: Tensor, out: Tensor, x_scale: Tensor | None = None, **_: Any
) -> PeerCall | None:
    """It is timed on inputs already quantised, with their scales in its own layout, even where ours gets a 16-bit x."""
    if out.dtype != torch.bfloat16 or len(weight) % 8 or x.shape[1] % 16:
        return None
    library.set_pdl(True)
    codes, scales = quantized(x, ue8m0=False) if x_scale is None else (x, x_scale)
    tokens, result = (codes.contiguous(), library.get_mn_major_tma_aligned_tensor(scales)), torch.empty_like(out)

    def call() -> Tensor:
        library.fp8_gemm_nt(tokens, (weight, weight_scale), result, compiled_dims="nk")
        return result

    return call
