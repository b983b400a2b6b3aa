"""Packed keys with a range for each token, and their float32 logits."""

import random

import torch
from torch import Tensor

from ...runtime.reference.indexer import logits_of
from ...runtime.signature import Shape
from ..indexer_problem import codes, queries, scales, tolerance
from ..problem import Expected, Function, Tensors


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    tokens, length = shape["tokens"], shape["kv_len"]
    ends = torch.arange(length - tokens + 1, length + 1, dtype=torch.int32, device=device).clamp_(min=0)
    keys = {"k": codes(device, length), "k_scale": scales(device, length)}
    return {**queries(device, tokens, shape["heads"]), **keys, "starts": torch.zeros_like(ends), "ends": ends}


def inputs(shape: Shape, device: str) -> Tensors:
    """Runs of causal tokens, some of whose ranges are empty or reach beyond the keys. The first sees them all."""
    length, ranges = shape["kv_len"], [(-3, shape["kv_len"] + 3)]
    while len(ranges) < shape["tokens"]:
        start = random.randint(-2, length)
        end = random.choice([start - 3, length - 3, random.randint(start, length)])
        ranges += [(start, end + token) for token in range(random.randint(1, 13))]
    starts, ends = torch.tensor(ranges[: shape["tokens"]], dtype=torch.int32, device=device).T.contiguous()
    return {**timing_inputs(shape, device, 0), "starts": starts, "ends": ends}


def outputs(shape: Shape, device: str) -> Tensors:
    return {"out": torch.empty(shape["tokens"], shape["kv_len"], device=device)}


def expected(inputs: Tensors) -> dict[str, Expected]:
    q, weights, k, k_scale, starts, ends = (inputs[name] for name in ("q", "weights", "k", "k_scale", "starts", "ends"))
    column = torch.arange(len(k), device=k.device)
    junk = (column < starts[:, None]) | (column >= ends[:, None])
    value = logits_of(q, weights, k, k_scale).masked_fill_(junk, 0)
    return {"out": Expected(value, tolerance(q, weights, k, k_scale), junk)}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    larger: Tensor = max(inputs["q"], inputs["k"], key=Tensor.numel)
    return larger


def as_served(function: Function) -> Function:
    return function
