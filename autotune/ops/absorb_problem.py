"""Inputs, the float32 answer and the baseline of the absorb products."""

import functools

import torch
from torch import Tensor

from ..runtime.declare import Op
from ..runtime.ops._absorb import K_MAJOR
from ..runtime.signature import Shape
from ..runtime.tensors import DTYPES
from .problem import Expected, Function, Tensors
from .qkv_a_gemm.problem import expected_product


def _operands(product: Op, inputs: Tensors) -> list[Tensor]:
    return [inputs[name] for name in product.positional.split()]


def inputs(product: Op, shape: Shape, device: str) -> Tensors:
    normal = functools.partial(torch.randn, dtype=DTYPES[shape["dtype"]], device=device)
    heads, k, n = shape["heads"], shape["k"], shape["n"]
    weight = normal(heads, n, k).mT if shape["layout"] == K_MAJOR else normal(heads, k, n)
    return dict(zip(product.positional.split(), (normal(shape["tokens"], heads, k), weight), strict=True))


def outputs(shape: Shape, device: str) -> Tensors:
    size = shape["tokens"], shape["heads"], shape["n"]
    return {"out": torch.empty(size, dtype=DTYPES[shape["dtype"]], device=device)}


def expected(product: Op, inputs: Tensors) -> dict[str, Expected]:
    x, weight = _operands(product, inputs)
    return {"out": expected_product(torch.einsum("thk,hkn->thn", x.float(), weight.float()), x.dtype)}


def streamed(product: Op, shape: Shape, inputs: Tensors) -> Tensor:
    return _operands(product, inputs)[1]


def baseline(product: Op, out: Tensor, **inputs: Tensor) -> Tensor:
    x, weight = _operands(product, inputs)
    return torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))


def eager_baseline(product: Op, **inputs: Tensor) -> Function:
    x, weight = _operands(product, inputs)
    return functools.partial(torch.bmm, x.transpose(0, 1), weight)


def as_served(function: Function) -> Function:
    return function
