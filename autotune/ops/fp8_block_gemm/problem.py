"""Inputs of a block-fp8 projection, and its float32 answer."""

import functools

import torch
from torch import Tensor

from ...runtime.formats import GROUP
from ...runtime.reference.codes import E4M3, E4M3_MAX, dequantized, quantized
from ...runtime.reference.products import rounded_activations
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..indexer_problem import PRODUCT_NOISE
from ..problem import Expected, Tensors
from ..qkv_a_gemm.problem import as_served, outputs

__all__ = ["as_served", "expected", "inputs", "outputs", "streamed"]

CODE_RMS = 100


def inputs(shape: Shape, device: str) -> Tensors:
    """Neighbouring scales differ up to fivefold, so that a block with another's shows. The outputs are near 1."""
    m, n, k = shape["m"], shape["n"], shape["k"]
    normal, blocks = functools.partial(torch.randn, dtype=DTYPES[shape["dtype"]], device=device), -(-k // GROUP)

    def sizes(rows: int) -> Tensor:
        return torch.rand(rows, blocks, device=device).add_(0.25)

    x = normal(m, k).mul_(sizes(m).repeat_interleave(GROUP, 1)[:, :k])
    weights = {
        "weight": normal(n, k).mul_(CODE_RMS).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3),
        "weight_scale": sizes(-(-n // GROUP)).div_(CODE_RMS * k**0.5),
    }
    if shape["x_dtype"] != "fp8":
        return {"x": x, **weights}
    codes, scales = quantized(x, ue8m0=False)
    return {"x": codes.contiguous(), **weights, "x_scale": scales}


def _block_squares(matrix: Tensor) -> Tensor:
    return torch.nn.functional.pad(matrix.square(), (0, -matrix.shape[1] % GROUP)).view(len(matrix), -1, GROUP).sum(2)


def expected(inputs: Tensors) -> dict[str, Expected]:
    """An output may be off by one rounding to x's default dtype, plus what Hopper's accumulator drops in each block.

    That cuts each of a block's 128 products at 2^-13 of the largest term or running sum. None of those exceeds
    |x| * |w| over the block, and the cuts' signs follow the products', so they add to 2^-13 * sqrt(128 / 3) of that,
    which is under PRODUCT_NOISE. The blocks' errors are independent.
    """
    x = rounded_activations(inputs["x"], inputs.get("x_scale"), inputs.get("ue8m0", False))
    weight = dequantized(inputs["weight"], inputs["weight_scale"])
    value, noise = x @ weight.T, (_block_squares(x) @ _block_squares(weight).T).sqrt_().mul_(PRODUCT_NOISE)
    dtype = torch.float16 if inputs["x"].dtype == torch.float16 else torch.bfloat16
    return {"out": Expected(value, noise.add_(value.abs(), alpha=torch.finfo(dtype).eps / 2))}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    larger: Tensor = max(inputs["x"], inputs["weight"], key=lambda matrix: matrix.nbytes)
    return larger
