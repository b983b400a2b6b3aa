"""Packed requests with their block keys, and the float32 scores."""

import itertools
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.ops._qsa import EPS, MAX_SIZE, RATIO
from ...runtime.ops.qsa_scores import usual_pairs
from ...runtime.reference.qsa import Inputs, fill_scores, queries
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..mla_decode.lengths import TURNS
from ..problem import Expected, Function, Tensors
from . import traffic
from .lengths import request_lengths

__all__ = ["TURNS", "as_served", "expected", "inputs", "outputs", "streamed", "timing_inputs", "touched_bytes"]

# Of each q * k, whose errors are independent. Two bf16 parts hold q to 2^-16, and one fp16 part only to 2^-11.
TERM_NOISE = 2**-14
MOST_HELD = 16  # bytes of a timed set for each that counts. So a rotation takes about 3 GB on an H100.


def inputs_with(
    shape: Shape, device: str, counts: Sequence[int], lengths: Sequence[int], tables: int = 0, spare: int = 0
) -> Tensors:
    """`tables` of angles, or else one for all. They follow the keys in one storage, which ends in `spare` words."""
    batch, bound, width, dtype = shape["batch"], shape["kv_len"], shape["head_dim"], DTYPES[shape["dtype"]]
    angles = torch.rand(*[tables][:tables], bound, usual_pairs(width), device=device).mul_(2 * torch.pi)
    sizes = batch, bound // RATIO, width
    words = -(-torch.Size(sizes).numel() // 8) * 4
    parts = [words, angles.numel(), angles.numel(), spare]
    keys, cos, sin, _ = torch.empty(sum(parts), device=device).split(parts)
    return {
        "q": torch.randn(batch * shape["q_len"], shape["heads"], width, device=device).mul_(3).to(dtype),
        "block_keys": keys.view(dtype)[: torch.Size(sizes).numel()].view(sizes).normal_(),
        "cu_seqlens": torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device),
        "seq_lens": torch.tensor(lengths, dtype=torch.int32, device=device),
        "norm_weight": torch.randn(width, device=device).mul_(0.3).add_(1).to(dtype),
        "cos": torch.cos(angles, out=cos.view(angles.shape)),
        "sin": torch.sin(angles, out=sin.view(angles.shape)),
    }


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    """Keys and angles are made for the longest request. Their junk past it lies over what follows, to save memory."""
    batch, bound, width, lengths = shape["batch"], shape["kv_len"], shape["head_dim"], request_lengths(shape, turn)
    longest, pairs = max(lengths), usual_pairs(width)
    spare = max((bound - longest) * pairs, (bound // RATIO - longest // RATIO) * -(-width // 2))
    made = inputs_with({**shape, "kv_len": longest}, device, [shape["q_len"]] * batch, lengths, spare=spare)
    sizes = {"block_keys": (batch, bound // RATIO, width), "cos": (bound, pairs), "sin": (bound, pairs)}
    return {**made, **{name: made[name].as_strided(size, made[name].stride()) for name, size in sizes.items()}}


def touched_bytes(shape: Shape, tensors: Tensors) -> int:
    """Most of the scores' room is never written. If it counted, a rotation would be short enough to stay in L2."""
    held: int = tensors["block_keys"].untyped_storage().nbytes() + tensors["out"].nbytes
    return max(traffic(shape), held // MOST_HELD)


def inputs(shape: Shape, device: str) -> Tensors:
    """The first request is long. The others may be empty, short or as long as fits, and unused blocks hold NaN."""
    batch, q_len, bound = shape["batch"], shape["q_len"], shape["kv_len"]
    cuts = sorted(random.randint(q_len, batch * q_len) for _ in range(batch - 1))
    counts = [last - first for first, last in itertools.pairwise([0, q_len, *cuts])]
    lengths = [bound - random.randint(0, bound // 8)] + [
        random.choice([0, min(n, bound), min(n + RATIO, bound), bound])
        if random.random() < 0.25
        else random.randint(0, bound)
        for n in counts[1:]
    ]
    made = inputs_with(shape, device, counts, lengths, batch if batch <= 8 and random.random() < 0.5 else 0)
    unused = torch.arange(bound // RATIO, device=device) >= made["seq_lens"][:, None] // RATIO
    made["block_keys"].masked_fill_(unused[..., None], torch.nan)
    return {**made, "norm_weight": made["norm_weight"].float() * 1.001} if random.random() < 0.5 else made


def outputs(shape: Shape, device: str) -> Tensors:
    tokens = shape["batch"] * shape["q_len"]
    counts = {name: torch.empty(tokens, dtype=torch.int32, device=device) for name in ("ends", "lengths")}
    return {"out": torch.empty(tokens, shape["kv_len"] // RATIO, device=device), **counts}


def expected(inputs: Tensors) -> dict[str, Expected]:
    given = Inputs(inputs["q"], *(inputs[name] for name in Inputs._fields[1:]))
    ratio, bound, eps = inputs.get("ratio", RATIO), inputs.get("max_seq_len", MAX_SIZE), inputs.get("eps", EPS)
    (tokens, _, width), columns = given.x.shape, min(given.block_keys.shape[1], bound // ratio)
    (value, allowed), (ends, lengths) = given.cos.new_zeros(2, tokens, columns), given.seq_lens.new_empty(2, tokens)
    fill_scores(given, 0, ratio, eps, value, ends, lengths)
    for rows, _, q, keys in queries(given, range(tokens), ratio, eps):
        allowed[rows, : len(keys)] = torch.outer(q.norm(dim=2).sum(1) * (TERM_NOISE / width), keys.norm(dim=1))
    junk, exact = torch.arange(columns, device=ends.device) >= ends[:, None], value.new_zeros(())
    counts = {"ends": Expected(ends.double(), exact), "lengths": Expected(lengths.double(), exact)}
    return {"out": Expected(value.masked_fill_(junk, 0), allowed, junk), **counts}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    keys: Tensor = inputs["block_keys"]
    return keys.as_strided([int((inputs["seq_lens"] // RATIO).sum()) * keys.shape[2]], [1])


def as_served(function: Function) -> Function:
    return function
