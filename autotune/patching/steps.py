"""From a call's mask and position ids to the arguments that all its layers share."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .graphs import is_capturing
from .pages import Buffers, Pages

# A device-side assertion takes 255 characters.
CHANGED_MASK = (
    "attention_mask differs from earlier calls in the columns that are cached. "
    "Only add columns to it, or start a new cache."
)
BAD_POSITIONS = (
    "position_ids must rise by 1 from each real token of a sequence to the next, across calls too. "
    "Pass attention_mask.cumsum(-1) - 1 for the new columns in every call."
)
FULL = "a replay ran past the end of the cache. Start from a StaticCache with a larger max_cache_len."


class ForwardPass(NamedTuple):
    buffers: Buffers
    cu_seqlens: Tensor
    seq_lens: Tensor
    bounds: dict[str, int]
    tokens: Tensor | None = None  # which of the B * S rows the layer gets, unless it gets them all


def begin_step(pages: Pages, batch: int, new: int, mask: Tensor | None, positions: Tensor | None) -> ForwardPass:
    """Counts `new` more columns. One that follows others never waits for the device, which then does the checks."""
    capturing, columns = is_capturing(pages.kind.device), pages.settle()
    decodes = new == 1 and columns > 0
    _check_shapes(batch, columns, new, mask, positions)
    if capturing:
        if not decodes or mask is not None:
            raise ValueError(
                "a CUDA graph can capture only one new token a sequence, after a prefill and with no attention_mask. "
                "Leave the mask out: the cache remembers the padding."
            )
        pages.is_captured = True
    pages.make_room(batch, new)
    buffers, waits = pages.buffers, not decodes or pages.kind.device.type != "cuda"

    real = None
    if mask is not None:
        mask = mask.to(buffers.real)
        _require((mask[:, :columns] == buffers.real[:, :columns]).all(), CHANGED_MASK, waits)
        real = mask[:, columns : columns + new]
        if positions is None:
            positions = torch.arange(columns, columns + new, device=mask.device)[None]  # as transformers does
    if positions is not None:
        _follow_positions(buffers, positions.to(pages.kind.device), real, waits)
    if real is not None:
        buffers.real[:, columns : columns + new] = real
    if capturing:
        buffers.replays.add_(1)
        _require((buffers.lengths < pages.capacity).all(), FULL, waits)
    else:
        pages.columns += new
    return _decode(buffers, real) if decodes else _prefill(buffers, real, new)


def _check_shapes(batch: int, columns: int, new: int, mask: Tensor | None, positions: Tensor | None) -> None:
    if not isinstance(mask, Tensor | None):
        raise ValueError(f"attention_mask is a {type(mask).__name__}. Pass a tensor [batch, columns] of padding.")
    if mask is not None and (mask.dim() != 2 or len(mask) != batch or mask.shape[1] < columns + new):
        raise ValueError(
            f"attention_mask is {list(mask.shape)}, but a patched model takes only a mask of padding. "
            f"Pass [{batch}, {columns + new}], for the {columns} cached columns and the {new} new ones."
        )
    if positions is not None and positions.shape not in ((batch, new), (1, new)):
        raise ValueError(f"position_ids is {list(positions.shape)}. Pass [{batch}, {new}], for the new columns.")


def _require(holds: Tensor, message: str, waits: bool) -> None:
    if not waits:
        torch._assert_async(holds, message)
    elif not holds:
        raise ValueError(message)


def _follow_positions(buffers: Buffers, positions: Tensor, real: Tensor | None, waits: bool) -> None:
    """The layer numbers a sequence's real tokens from 0. That is right if the caller's numbers are all equally off."""
    lengths = buffers.lengths[:, None]
    first = shifts = positions - lengths
    if shifts.shape[1] > 1:
        real = torch.ones_like(shifts, dtype=torch.bool) if real is None else real
        shifts = shifts - (real.cumsum(1) - 1)
        first = shifts.gather(1, real.int().argmax(1, keepdim=True))
    expected = torch.where(lengths > 0, buffers.shifts[:, None], first)
    agrees = shifts == expected
    _require((agrees if real is None else agrees | ~real).all(), BAD_POSITIONS, waits)
    buffers.shifts.copy_(expected[:, 0])


def _decode(buffers: Buffers, real: Tensor | None) -> ForwardPass:
    """A row of padding gets the length 0, for which the layer writes nothing."""
    if real is None:
        buffers.attended.copy_(buffers.lengths.add_(1))
    else:
        torch.mul(buffers.lengths.add_(real[:, 0]), real[:, 0], out=buffers.attended)
    return ForwardPass(buffers, buffers.one_each, buffers.attended, {"max_seqlen_q": 1})


def _prefill(buffers: Buffers, real: Tensor | None, new: int) -> ForwardPass:
    counts = torch.full_like(buffers.lengths, new) if real is None else real.sum(1, dtype=torch.int32)
    added, lengths = torch.stack([counts, buffers.lengths.add_(counts)]).tolist()
    bounds = {"max_seqlen_q": max(added), "max_seq_len": max(lengths), "max_total_len": sum(lengths)}
    if buffers.index_pages:  # so that a shared layer, too, can expand a short prefill
        bounds |= {"decode_seqlen_q": 0, "max_prefill_len": max(lengths), "max_prefill_total": sum(lengths)}
    tokens = None if real is None or min(added) == new else real.flatten().nonzero()[:, 0]
    return ForwardPass(buffers, pad(counts.cumsum(0, dtype=torch.int32), (1, 0)), buffers.lengths, bounds, tokens)
