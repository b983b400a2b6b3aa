"""The peers of qkv_a_gemm. All take only bf16, and each is asked for programmatic dependent launch, which ours uses."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import PeerCall


def fused_a_gemm(library: Any, x: Tensor, weight: Tensor, **_: Any) -> PeerCall | None:
    os.environ["TRTLLM_ENABLE_PDL"] = "1"  # read at its first call
    transposed, serves = weight.T, len(x) <= 16 and weight.shape == (2112, 7168)
    return _filling(x, weight, lambda out: library.dsv3_fused_a_gemm(x, transposed, out)) if serves else None


def tinygemm(library: Any, x: Tensor, weight: Tensor, **_: Any) -> PeerCall | None:
    serves = len(x) <= 64 and len(weight) % 16 == 0 and x.shape[1] % 64 == 0
    return _filling(x, weight, lambda out: library.tinygemm_bf16(x, weight, out, use_pdl=True)) if serves else None


def deep_gemm(library: Any, x: Tensor, weight: Tensor, **_: Any) -> PeerCall | None:
    library.set_pdl(True)
    serves = len(weight) % 8 == 0 and x.shape[1] % 64 == 0
    return _filling(x, weight, lambda out: library.bf16_gemm_nt(x, weight, out, compiled_dims="nk")) if serves else None


def _filling(x: Tensor, weight: Tensor, multiply: Callable[[Tensor], object]) -> PeerCall | None:
    if x.dtype != torch.bfloat16:
        return None
    out = x.new_empty(len(x), len(weight))

    def call() -> Tensor:
        multiply(out)
        return out

    return call
