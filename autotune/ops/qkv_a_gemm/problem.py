"""Inputs, the float32 answer and the baseline of the QKV-A projection."""

import functools

import torch
from torch import Tensor

from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..problem import Expected, Function, Tensors

SUMMING_NOISE = 2**-10  # of the outputs' RMS. Dropping one product in 7168 moves an output by 12 times that.


def inputs(shape: Shape, device: str) -> Tensors:
    normal = functools.partial(torch.randn, dtype=DTYPES[shape["dtype"]], device=device)
    return {"x": normal(shape["m"], shape["k"]), "weight": normal(shape["n"], shape["k"])}


def outputs(shape: Shape, device: str) -> Tensors:
    return {"out": torch.empty(shape["m"], shape["n"], dtype=DTYPES[shape["dtype"]], device=device)}


def expected_product(value: Tensor, dtype: torch.dtype) -> Expected:
    """An output may be off by one rounding, plus what another order of summing costs."""
    rounding = value.abs() * torch.finfo(dtype).eps / 2
    return Expected(value, rounding + SUMMING_NOISE * value.square().mean().sqrt())


def expected(inputs: Tensors) -> dict[str, Expected]:
    x, weight = inputs["x"], inputs["weight"]
    return {"out": expected_product(x.float() @ weight.float().T, x.dtype)}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    weight: Tensor = inputs["weight"]
    return weight


def baseline(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
    return torch.mm(x, weight.t(), out=out)


def eager_baseline(x: Tensor, weight: Tensor) -> Function:
    return functools.partial(torch.mm, x, weight.t())


def as_served(function: Function) -> Function:
    return functools.partial(function, static_weight=True)
