"""What the gate and the timer ask of expanded MLA attention."""

import itertools
import random

import torch
from torch import Tensor

from ...runtime.formats import MLA
from ...runtime.reference.prefill import by_head, pieces
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..attention_answer import answer
from ..mla_decode.inputs import SOFTMAX_SCALE, SPREADS
from ..problem import Expected, Function, Tensors
from .lengths import Lengths, gate_lengths, timed_lengths

SCALES, FP8_SCALES = ("q_scale", "k_scale", "v_scale"), (0.043, 0.37, 0.21)
MARGIN = 3  # rows of NaN before the first sequence's keys, and after the last one's


def _normal(shape: Shape, device: str, rows: int, width: str) -> Tensor:
    return torch.randn(rows, shape["heads"], shape[width], dtype=DTYPES[shape["dtype"]], device=device)


def _arguments(shape: Shape, tensors: list[Tensor], lengths: Lengths, first_key: int, on_device: bool) -> Tensors:
    device, scales = tensors[0].device, {}
    if shape["kv_dtype"] == "fp8":
        tensors = [tensor.div_(scale).to(DTYPES["fp8"]) for tensor, scale in zip(tensors, FP8_SCALES, strict=True)]
        values = [torch.tensor([scale], device=device) for scale in FP8_SCALES] if on_device else FP8_SCALES
        scales = dict(zip(SCALES, values, strict=True))
    queries, keys = zip(*lengths, strict=True)
    offsets = {
        name: torch.tensor(list(itertools.accumulate(sizes, initial=first)), dtype=torch.int32, device=device)
        for name, sizes, first in (("cu_seqlens_q", queries, 0), ("cu_seqlens_k", keys, first_key))
    }
    options = {"max_seqlen_q": shape["q_len"], "softmax_scale": SOFTMAX_SCALE}
    return {**dict(zip("qkv", tensors, strict=True)), **offsets, **options, **scales}


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    lengths = timed_lengths(shape)
    keys = sum(length for _, length in lengths)
    sizes = (shape["tokens"], "head_dim"), (keys, "head_dim"), (keys, "v_head_dim")
    return _arguments(shape, [_normal(shape, device, *size) for size in sizes], lengths, 0, on_device=False)


def inputs(shape: Shape, device: str) -> Tensors:
    """The keys that no query may see are NaN. Each row's scores are flat, peaked or in between."""
    lengths = gate_lengths(shape)
    is_used = torch.tensor([False, *(queries > 0 for queries, _ in lengths), False])
    unused = ~is_used.repeat_interleave(torch.tensor([MARGIN, *(keys for _, keys in lengths), MARGIN])).to(device)
    k, v = (_normal(shape, device, len(unused), width) for width in ("head_dim", "v_head_dim"))
    q = _normal(shape, device, shape["tokens"], "head_dim")
    spreads = torch.tensor(SPREADS, device=device)[torch.randint(len(SPREADS), q.shape[:2], device=device)]
    q.mul_(spreads[..., None] / (SOFTMAX_SCALE * shape["head_dim"] ** 0.5))
    tensors = [q, *(rows.masked_fill_(unused[:, None, None], torch.nan) for rows in (k, v))]
    given = {**_arguments(shape, tensors, lengths, MARGIN, random.random() < 0.5), "causal": random.random() < 0.7}
    pair = given["k"][..., : -MLA.rope], given["k"][:, 0, -MLA.rope :]
    return {**given, "k": pair} if random.random() < 0.5 else given


def outputs(shape: Shape, device: str) -> Tensors:
    lse = torch.empty(shape["tokens"], shape["heads"], device=device)
    return {"out": lse.new_empty((*lse.shape, shape["v_head_dim"]), dtype=DTYPES[shape["dtype"]]), "lse": lse}


def expected(inputs: Tensors) -> dict[str, Expected]:
    q, v, offsets = inputs["q"], inputs["v"], (inputs["cu_seqlens_q"], inputs["cu_seqlens_k"])
    k, k_rope = (inputs["k"], None) if isinstance(inputs["k"], Tensor) else inputs["k"]
    of_q, of_k, of_v = (float(inputs.get(name, 1)) for name in SCALES)
    rope, scales = None if k_rope is None else k_rope[:, None], (inputs["softmax_scale"] * of_q * of_k, of_v)
    rows = by_head(q.new_empty((*q.shape[:2], 0), dtype=q.dtype if q.itemsize > 1 else torch.bfloat16))
    found = answer(rows, pieces(q, k, rope, v, *offsets, *scales, inputs.get("causal", True)), v.shape[2])
    token = torch.arange(len(q), device=q.device)
    outside = (token < offsets[0][0]) | (token >= offsets[0][-1])

    def by_token(value: Tensor, tolerance: Tensor) -> Expected:
        junk = outside.view(-1, *[1] * (value.dim() - 2))
        return Expected(
            value.squeeze(2).transpose(0, 1).masked_fill_(junk, 0), tolerance.squeeze(2).transpose(0, 1), junk
        )

    return {name: by_token(value, tolerance) for name, (value, tolerance, _) in found.items()}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    """The keys, which are the largest input. Long sequences are bound by arithmetic, far above this floor."""
    k: Tensor = inputs["k"]
    return k


def as_served(function: Function) -> Function:
    return function
