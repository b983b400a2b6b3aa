"""A paged cache of the indexer's keys, and its float32 logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.formats import INDEX
from ...runtime.reference.indexer import paged_logits, sequences
from ...runtime.signature import Shape
from ..indexer_problem import codes, queries, scales, tolerance
from ..mla_decode.inputs import gate_lengths, shuffled_pages
from ..mla_decode.lengths import TURNS, mean_keys, timed_lengths
from ..problem import Expected, Function, Tensors
from . import as_decode

__all__ = ["TURNS", "as_served", "expected", "inputs", "outputs", "streamed", "timing_inputs"]


def inputs_with(shape: Shape, device: str, seq_lens: Sequence[int], least_keys: int = 0) -> Tensors:
    """Unused slots hold NaN, and unused entries of the table junk."""
    lengths, page_size, bound = torch.tensor(seq_lens, device=device), shape["page_size"], shape["kv_len"]
    table, left = shuffled_pages(lengths.clamp(min=0), page_size, bound, -(-least_keys // page_size))
    parts = codes(device, *left.shape).view(torch.uint8), scales(device, *left.shape, 1).view(torch.uint8)
    cache = torch.cat([part.masked_fill_(left[..., None] <= 0, 0xFF).flatten(1) for part in parts], 1)
    paging = {"k_cache": cache, "block_table": table, "seq_lens": lengths.int(), "max_seq_len": bound}
    return {**queries(device, shape["batch"], shape["q_len"], shape["heads"]), **paging}


def inputs(shape: Shape, device: str) -> Tensors:
    return inputs_with(shape, device, gate_lengths(as_decode(shape)))


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    """Every cache can hold the mean one, which the floor reads. The table has no junk, as peers may read ahead."""
    made = inputs_with(shape, device, timed_lengths(as_decode(shape), turn), mean_keys(as_decode(shape)))
    made["block_table"].clamp_(0, len(made["k_cache"]) - 1)
    return made


def outputs(shape: Shape, device: str) -> Tensors:
    return {"out": torch.empty(shape["batch"] * shape["q_len"], shape["kv_len"], device=device)}


def expected(inputs: Tensors) -> dict[str, Expected]:
    q, k_cache, weights, table = (inputs[name] for name in ("q", "k_cache", "weights", "block_table"))
    (batch, q_len), bound = q.shape[:2], inputs["max_seq_len"]
    lengths, (value, allowed) = inputs["seq_lens"].clamp(min=0), weights.new_zeros(2, batch, q_len, bound)
    paged_logits(q, k_cache, weights, table, lengths, value.flatten(0, 1), bound)
    for b, (keys, key_scales) in enumerate(sequences(k_cache, table, lengths)):
        allowed[b, :, : len(keys)] = tolerance(q[b], weights[b], keys, key_scales)
    ends = lengths[:, None] + torch.arange(1 - q_len, 1, device=q.device)
    junk = torch.arange(bound, device=q.device) >= ends.view(-1, 1)
    return {"out": Expected(value.flatten(0, 1).masked_fill_(junk, 0), allowed.flatten(0, 1), junk)}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    """As many keys as the mean timed call reads, whichever turn these inputs are."""
    keys: Tensor = inputs["k_cache"].view(-1, INDEX.row)
    return keys[: mean_keys(as_decode(shape))]


def as_served(function: Function) -> Function:
    return function
