"""topk_indices by a stable sort."""

import torch
from torch import Tensor

from ..ops.topk_indices import LENGTHS

MAX_SCORES = 1 << 24  # sorted at once
NAN_RANK, OUTSIDE_RANK = 1 - 2**31, -(2**31)


def topk(
    logits: Tensor, ends: Tensor, starts: Tensor | None, block_table: Tensor | None, seq_ids: Tensor | None,
    out: Tensor, page_size: int,
) -> None:  # fmt: skip
    if not (out.numel() and logits.numel()) or (out.is_cuda and block_table is not None and not block_table.numel()):
        out.fill_(-1)
        return
    (tokens, width), k = logits.shape, out.shape[1]
    first = torch.zeros_like(ends).long() if starts is None else starts.long().clamp(0, width)
    last = ends.long().clamp(0, width)
    sequences = torch.arange(tokens, device=out.device) if seq_ids is None else seq_ids.long()
    if block_table is not None:
        listed = (sequences >= 0) & (sequences < len(block_table))
        last = last.where(listed, first)
        LENGTHS.require_at_most(last - first, block_table.shape[1] * page_size)
    out.fill_(-1)
    step = max(1, MAX_SCORES // max(width, 1))
    for rows in (slice(row, row + step) for row in range(0, tokens, step)):
        columns = _best_columns(logits[rows].detach(), first[rows, None], last[rows, None], k)
        if block_table is not None:
            row, place = (columns >= 0).nonzero(as_tuple=True)
            position = columns[row, place] - first[rows][row]
            page = block_table[sequences[rows][row], position // page_size].long()
            columns[row, place] = (page * page_size + position % page_size).masked_fill_(page < 0, -1)
        out[rows, : columns.shape[1]] = columns


def _best_columns(scores: Tensor, first: Tensor, last: Tensor, k: int) -> Tensor:
    """In ascending order, then -1."""
    width, bits = scores.shape[1], scores.contiguous().view(torch.int32)
    column = torch.arange(width, device=scores.device)
    ranks = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).masked_fill_(scores.isnan(), NAN_RANK)
    ranks.masked_fill_((column < first) | (column >= last), OUTSIDE_RANK)
    best, columns = (part[:, :k] for part in ranks.sort(descending=True, stable=True))
    columns = columns.masked_fill(best == OUTSIDE_RANK, width).sort().values
    return columns.masked_fill_(columns == width, -1)
