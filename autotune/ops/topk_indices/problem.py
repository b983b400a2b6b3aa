"""Scores to select from, and the one right answer."""

import random
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...runtime.formats import PAGE_SIZE
from ...runtime.reference.topk import topk
from ...runtime.signature import Shape
from ..mla_decode.lengths import TURNS
from ..problem import Expected, Function, Tensors
from ..typical_lengths import LENGTHS
from .lengths import timed_ends

INDEX_HEADS = 16
MOST_GATED_SCORES = 1 << 27  # where the width is only a bound


def _indexed(normal: Tensor) -> Tensor:
    """As the indexer makes them: a weighted sum of rectified products, times a scale for each key."""
    total = torch.zeros_like(normal)
    for weights in torch.randn(INDEX_HEADS, len(normal), 1, device=normal.device):
        total.addcmul_(torch.randn_like(normal).relu_(), weights)
    return total.mul_(torch.rand_like(normal[:1]) + 0.5)


def _with_extremes(normal: Tensor, share: float) -> Tensor:
    extremes = normal.new_tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-45, -1e-45])
    drawn = extremes[torch.randint_like(normal, len(extremes), dtype=torch.long)]
    return torch.where(torch.rand_like(normal) < share, drawn, normal)


# Each turns normal values into scores. The first TURNS are timed.
KINDS: dict[str, Callable[[Tensor], Tensor]] = {
    "normal": lambda normal: normal,
    "the indexer's": _indexed,
    "crowded": lambda normal: normal + 100,
    "a few last bits apart": lambda normal: normal.mul(4e-7).sub_(1),
    "few values": lambda normal: normal.mul(2).round_(),
    "zeros of both signs": lambda normal: normal * (normal.abs() > 3),
    "some extremes": lambda normal: _with_extremes(normal.bfloat16().float(), 0.01),
    "all extremes": lambda normal: _with_extremes(normal, 1),
    "mostly NaN": lambda normal: normal.masked_fill(normal.abs() < 3, torch.nan),
}


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    """Rows that are not full are paged, as the layer's are. Their junk lies over the next rows, to save memory."""
    tokens, width, ends = shape["tokens"], shape["kv_len"], timed_ends(shape, turn)
    kind = list(KINDS.values())[turn % TURNS]
    arguments = {"ends": torch.tensor(ends, dtype=torch.int32, device=device), "k": shape["k"]}
    if LENGTHS not in shape:
        return {"logits": kind(torch.randn(tokens, width, device=device)), **arguments}
    pages = -(-max(ends) // PAGE_SIZE)
    scores = kind(torch.randn(tokens, pages * PAGE_SIZE, device=device))
    logits = pad(scores.flatten(), (0, width)).as_strided((tokens, width), scores.stride())
    table = torch.randperm(tokens * pages, dtype=torch.int32, device=device).view(tokens, pages)
    ids = torch.arange(tokens, dtype=torch.int32, device=device)  # a peer takes none
    return {"logits": logits, **arguments, "block_table": table, "seq_ids": ids}


def inputs(shape: Shape, device: str) -> Tensors:
    """The rows take turns at the kinds. Junk outside a row's range would win, and the first row is long."""
    tokens, length, k = shape["tokens"], shape["kv_len"], shape["k"]
    if LENGTHS in shape:
        length = min(length, -(-MOST_GATED_SCORES // tokens))
    logits, kinds = torch.randn(tokens, length, device=device), random.sample(list(KINDS.values()), len(KINDS))
    for first, kind in enumerate(kinds[:tokens]):
        logits[first :: len(kinds)] = kind(logits[first :: len(kinds)])
    has_starts, awkward = random.random() < 0.5, [-5, 0, 1, k - 1, k, k + 1, length, length + 9]
    starts = [random.randint(-1, length // 8) * has_starts for _ in range(tokens)]
    counts = [random.choice(awkward) if random.random() < 0.25 else random.randint(0, length) for _ in range(tokens)]
    counts[0] = length - random.randint(0, length // 8)
    first_columns, sizes = torch.tensor([starts, counts], dtype=torch.int32, device=device)
    ends, column = first_columns + sizes, torch.arange(length, device=device)
    logits.masked_fill_((column < first_columns[:, None]) | (column >= ends[:, None]), torch.inf)
    arguments = {"logits": logits, "ends": ends, "k": k, **({"starts": first_columns} if has_starts else {})}
    return {**arguments, **(_paging(tokens, length, device) if random.random() < 0.5 else {})}


def _paging(tokens: int, length: int, device: str) -> Tensors:
    page_size, sequences = random.choice([1, 48, PAGE_SIZE]), min(tokens, 3)
    table = torch.randperm(sequences * -(-length // page_size), dtype=torch.int32, device=device).view(sequences, -1)
    ids = {"seq_ids": torch.randint(sequences, (tokens,), dtype=torch.int32, device=device)} if tokens > 2 else {}
    return {"block_table": table, "page_size": page_size, **ids}


def outputs(shape: Shape, device: str) -> Tensors:
    return {"out": torch.empty(shape["tokens"], shape["k"], dtype=torch.int32, device=device)}


def expected(inputs: Tensors) -> dict[str, Expected]:
    logits, optional = inputs["logits"], (inputs.get(name) for name in ("starts", "block_table", "seq_ids"))
    out, (starts, table, ids) = inputs["ends"].new_empty(len(logits), inputs["k"]), optional
    topk(logits, inputs["ends"], starts, table, ids, out, inputs.get("page_size", PAGE_SIZE))
    return {"out": Expected(out.double(), logits.new_zeros(()))}


def streamed(shape: Shape, inputs: Tensors) -> Tensor:
    logits: Tensor = inputs["logits"]
    return logits.as_strided([int(inputs["ends"].sum())], [1])


def as_served(function: Function) -> Function:
    return function
