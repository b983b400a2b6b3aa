"""Caches and lists of slots: plain ones to time, and awkward ones for the gate."""

import random

import torch
from torch import Tensor

from ...runtime.formats import GROUP, MLA, PAGE_SIZE
from ...runtime.reference.codes import packed_rows
from ...runtime.reference.sparse import pieces
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..attention_answer import answer
from ..mla_decode.inputs import SOFTMAX_SCALE, SPREADS
from ..problem import Expected, Function, Tensors
from .sequences import timed_sequences

DISTINCT_KEYS = 8192  # a timed cache repeats these
GATE_SLOTS = 48 * 128


def cache_of(keys: Tensor, shape: Shape) -> Tensor:
    """Its scales are not powers of two."""
    if shape["kv_dtype"] != "fp8":
        return keys.to(DTYPES[shape["dtype"]])
    return packed_rows(keys[:, : MLA.latent], keys[:, MLA.latent :], ue8m0=False)


def _queries(shape: Shape, device: str) -> Tensor:
    return torch.randn(shape["tokens"], shape["heads"], MLA.width, dtype=DTYPES[shape["dtype"]], device=device)


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    """Pages are shuffled, and each list is in the order of its positions, as `topk_indices` gives it."""
    tokens, k = shape["tokens"], shape["k"]
    sequences, spread = timed_sequences(tokens)
    width = -(-k * spread // PAGE_SIZE)
    table = torch.randperm(sequences * width, device=device).view(sequences, width).expand(tokens, width)
    positions = torch.rand(tokens, k * spread, device=device).topk(k).indices.sort().values
    indices = (table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE).int()
    pages = cache_of(torch.randn(DISTINCT_KEYS, MLA.width, device=device), shape).unflatten(0, (-1, PAGE_SIZE))
    kv = pages.repeat(-(-sequences * width // len(pages)), 1, 1)[: sequences * width]
    return {"q": _queries(shape, device), "kv": kv, "indices": indices, "softmax_scale": SOFTMAX_SCALE}


def inputs(shape: Shape, device: str) -> Tensors:
    """Even slots hold NaN, and are never listed. Each group of channels has its own size, and so its own scale."""
    tokens, k = shape["tokens"], shape["k"]
    keys = torch.randn(GATE_SLOTS, MLA.width, device=device)
    keys[:, : MLA.latent] *= (
        torch.rand(GATE_SLOTS, MLA.latent // GROUP, device=device).add_(0.5).repeat_interleave(GROUP, 1)
    )
    kv = cache_of(keys, shape)
    kv.view(torch.uint8)[::2] = 0xFF
    indices = 2 * torch.randint(GATE_SLOTS // 2, (tokens, k), dtype=torch.int32, device=device) + 1
    junk = indices.new_tensor([-1, -1, -(2**31), GATE_SLOTS, 2**31 - 1])[torch.randint_like(indices, 5)]
    spreads = torch.tensor(SPREADS, device=device)[torch.randint(len(SPREADS), (tokens, shape["heads"], 1))]
    return {
        "q": _queries(shape, device).mul_(spreads / (SOFTMAX_SCALE * MLA.width**0.5)),
        "kv": kv.unflatten(0, (-1, 48)) if random.random() < 0.5 else kv,
        "indices": torch.where(_padding(tokens, k, device), junk, indices),
        "softmax_scale": SOFTMAX_SCALE,
    }


def _padding(tokens: int, k: int, device: str) -> Tensor:
    """The rows take turns. The first has whole tiles of padding, whole tiles with none, and mixed ones."""
    place, draw = torch.arange(k, device=device), torch.rand(tokens, k, device=device)
    cut = draw[:, :1] * k
    kinds = [(place < k // 8) | (place > k // 2) & (draw < 0.1), draw < 0, place > cut, draw < 2, place < k - 1]
    rows = torch.arange(tokens, device=device)
    return torch.stack(torch.broadcast_tensors(*kinds))[rows % len(kinds), rows]


def outputs(shape: Shape, device: str) -> Tensors:
    rows = shape["tokens"], shape["heads"]
    out = torch.empty(*rows, MLA.latent, dtype=DTYPES[shape["dtype"]], device=device)
    return {"out": out, "lse": torch.empty(rows, device=device)}


def expected(inputs: Tensors) -> dict[str, Expected]:
    q = inputs["q"]
    found = answer(q[:, None], pieces(q, inputs["kv"], inputs["indices"], inputs["softmax_scale"]))
    return {name: Expected(one.value[:, 0], one.tolerance[:, 0]) for name, one in found.items()}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    """As many keys as the lists name, where the cache has that many."""
    keys: Tensor = inputs["kv"].flatten(0, -2)
    return keys[: inputs["indices"].numel()]


def as_served(function: Function) -> Function:
    return function
