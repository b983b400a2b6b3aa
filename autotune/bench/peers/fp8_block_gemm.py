"""The peers of fp8_block_gemm: DeepGEMM by itself for e4m3 activations, and after a quantising kernel for others."""

import importlib
from typing import Any

import torch
from torch import Tensor

from ...runtime.formats import GROUP
from ...runtime.reference.codes import E4M3_MAX, quantized
from . import PeerCall

LEAST_AMAX = 1e-10  # as SGLang passes it


def deep_gemm(library: Any, x: Tensor, x_scale: Tensor | None = None, **others: Any) -> PeerCall | None:
    """The scales are put into its own layout outside the time."""
    if x_scale is None:
        return None
    return _product(library, (x, library.get_mn_major_tma_aligned_tensor(x_scale)), **others)


def quantizer_and_deep_gemm(library: Any, x: Tensor, x_scale: Tensor | None = None, **others: Any) -> PeerCall | None:
    if x_scale is not None or x.shape[1] % GROUP:
        return None
    products, (codes, scales) = importlib.import_module("deep_gemm"), quantized(x, ue8m0=False)
    tokens = codes.contiguous(), products.get_mn_major_tma_aligned_tensor(scales)
    if not (product := _product(products, tokens, **others)):
        return None
    for made in tokens:  # so that the peer's error shows a quantiser that does nothing
        made.zero_()

    def call() -> Any:
        library.sgl_per_token_group_quant_8bit(x, *tokens, GROUP, LEAST_AMAX, -E4M3_MAX, E4M3_MAX)
        return product()

    return call


def _product(
    library: Any, tokens: tuple[Tensor, Tensor], weight: Tensor, weight_scale: Tensor, out: Tensor, **_: Any
) -> PeerCall | None:
    if out.dtype != torch.bfloat16 or len(weight) % 8 or weight.shape[1] % 16:
        return None
    library.set_pdl(True)
    result = torch.empty_like(out)

    def call() -> Tensor:
        library.fp8_gemm_nt(tokens, (weight, weight_scale), result, compiled_dims="nk")
        return result

    return call
