"""Inputs, the float32 answer and the baseline of the absorb products."""

import functools

import torch
from torch import Tensor

from ..runtime.absorb.signature import K_MAJOR, Product
from ..runtime.arguments import DTYPES
from ..runtime.signature import Shape
from .problem import Expected, Function, Tensors
from .qkv_a_gemm.problem import expected_product


def inputs(product: Product, shape: Shape, device: str) -> Tensors:
    normal = functools.partial(torch.randn, dtype=DTYPES[shape["dtype"]], device=device)
    heads, k, n = shape["heads"], shape["k"], shape["n"]
    weight = normal(heads, n, k).mT if shape["layout"] == K_MAJOR else normal(heads, k, n)
    return {product.x: normal(shape["tokens"], heads, k), product.weight: weight}


def outputs(shape: Shape, device: str) -> Tensors:
    size = shape["tokens"], shape["heads"], shape["n"]
    return {"out": torch.empty(size, dtype=DTYPES[shape["dtype"]], device=device)}


def expected(product: Product, inputs: Tensors) -> dict[str, Expected]:
    x, weight = inputs[product.x], inputs[product.weight]
    return {"out": expected_product(torch.einsum("thk,hkn->thn", x.float(), weight.float()), x.dtype)}


def streamed(product: Product, inputs: Tensors) -> Tensor:
    weight: Tensor = inputs[product.weight]
    return weight


def baseline(product: Product, out: Tensor, **inputs: Tensor) -> Tensor:
    return torch.bmm(inputs[product.x].transpose(0, 1), inputs[product.weight], out=out.transpose(0, 1))


def eager_baseline(product: Product, **inputs: Tensor) -> Function:
    return functools.partial(torch.bmm, inputs[product.x].transpose(0, 1), inputs[product.weight])


def as_served(function: Function) -> Function:
    return function
