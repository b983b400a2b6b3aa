"""Paged caches and queries: plain ones to time, and awkward ones for the gate."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from ...runtime.formats import MLA
from ...runtime.signature import Shape
from ...runtime.tensors import DTYPES
from ..problem import Tensors
from .lengths import mean_keys, timed_lengths

SOFTMAX_SCALE, KV_SCALE = 0.135234, 0.37
JUNK_PAGES = (2**31 - 1, -(2**31), -1, 0)

# The gate runs before every trial, and these keep its float32 answer to a few milliseconds.
MAX_LENGTH, MAX_OTHER_KEYS, MAX_PAIRS = 1 << 17, 1 << 14, 1 << 24

# A row's scores have one of these standard deviations. A flat row misses any one key in its LSE, and a peaked row
# tests the running maximum. The third kind prefers the newest keys, where masks go wrong, by a score of RECENCY.
FLAT, PEAKED, RECENT = SPREADS = (0.25, 4.0, 1.0)
RECENCY, MARK = 8.0, 64.0  # MARK is added to the last channel of the newest keys


def shuffled_pages(lengths: Tensor, page_size: int, bound: int, least_pages: int = 0) -> tuple[Tensor, Tensor]:
    """A block table with junk in its unused entries, and [pages, page_size] of how far each slot is from the end of
    its sequence: 1 for the newest key, and less for an unused slot.
    """
    device, width = lengths.device, -(-bound // page_size)
    left = lengths[:, None] - torch.arange(0, int(lengths.max()), page_size, device=device)
    used = left > 0
    left = left[used]
    count = max(len(left) + 2, least_pages)
    pages = 1 + torch.randperm(count - 1, device=device)[: len(left)]  # a masked load of the table gives page 0
    junk = torch.tensor(JUNK_PAGES, dtype=torch.int32, device=device)
    table = junk[torch.randint(len(junk), (width,), device=device)].repeat(len(lengths), 1)
    table[:, : used.shape[1]][used] = pages.int()
    at_first_slot = left.new_zeros(count).index_copy_(0, pages, left)
    return table, at_first_slot[:, None] - torch.arange(page_size, device=device)


def timing_inputs(shape: Shape, device: str, turn: int) -> Tensors:
    """Every cache can hold the mean one, which the floor reads."""
    return plain_inputs(shape, device, timed_lengths(shape, turn), mean_keys(shape))


def plain_inputs(shape: Shape, device: str, seq_lens: Sequence[int], least_keys: int = 0) -> Tensors:
    """Normal values on shuffled pages. The table has no junk, as peers may read ahead."""
    lengths, page_size = torch.tensor(seq_lens, device=device), shape["page_size"]
    table, left = shuffled_pages(lengths, page_size, shape["kv_len"], -(-least_keys // page_size))
    q, keys = _normal(shape, device, *_rows(shape)), _normal(shape, device, *left.shape)
    return _arguments(shape, q, keys, table.clamp_(0, len(keys) - 1), lengths, scale_on_device=True)


def inputs(shape: Shape, device: str) -> Tensors:
    return inputs_with(shape, device, gate_lengths(shape))


def inputs_with(shape: Shape, device: str, seq_lens: Sequence[int]) -> Tensors:
    lengths = torch.tensor(seq_lens, device=device)
    table, left = shuffled_pages(lengths.clamp(min=0), shape["page_size"], shape["kv_len"])
    keys = _normal(shape, device, *left.shape)
    keys[..., -1] += MARK * (left <= shape["q_len"] + 1)
    keys.masked_fill_(left[..., None] <= 0, torch.nan)
    batch, q_len, heads = _rows(shape)
    kinds = torch.randperm(batch * q_len * heads, device=device).view(batch, q_len, heads) % len(SPREADS)
    spreads = torch.tensor(SPREADS, device=device)[kinds]
    q = _normal(shape, device, batch, q_len, heads).mul_(spreads[..., None] / (SOFTMAX_SCALE * MLA.width**0.5))
    q[..., -1].masked_fill_(spreads == RECENT, RECENCY / (MARK * SOFTMAX_SCALE))
    return _arguments(shape, q, keys, table, lengths, scale_on_device=random.random() < 0.5)


def gate_lengths(shape: Shape) -> list[int]:
    """One sequence is about as long as is affordable, or just fits the bound. The rest are awkward or random."""
    batch, q_len, bound, page_size = shape["batch"], shape["q_len"], shape["kv_len"], shape["page_size"]
    affordable = MAX_PAIRS // (shape["heads"] * q_len)
    longest = min(bound, MAX_LENGTH, max(affordable, q_len + 130))
    first = longest - (0 if longest == bound and random.random() < 0.25 else random.randint(0, min(longest // 4, 70)))
    awkward = {0, 1, q_len - 1, q_len, 63, 64, 65, 128, page_size, page_size + 1}
    chosen = random.sample(sorted(awkward), min(len(awkward), batch - 1 - batch // 8))
    mean = max(1, min(MAX_OTHER_KEYS, affordable) // batch)
    others = [*chosen, *(random.randint(0, 2 * mean) for _ in range(batch - 1 - len(chosen)))]
    return random.sample([first, *(min(length, longest) for length in others)], batch)


def _rows(shape: Shape) -> tuple[int, int, int]:
    return shape["batch"], shape["q_len"], shape["heads"]


def _normal(shape: Shape, device: str, *sizes: int) -> Tensor:
    return torch.randn(*sizes, MLA.width, dtype=DTYPES[shape["dtype"]], device=device)


def _arguments(shape: Shape, q: Tensor, keys: Tensor, table: Tensor, lengths: Tensor, scale_on_device: bool) -> Tensors:
    arguments = {"q": q, "kv_cache": keys, "block_table": table, "seq_lens": lengths.int()}
    options = {"softmax_scale": SOFTMAX_SCALE, "max_seq_len": shape["kv_len"]}
    if shape["kv_dtype"] != "fp8":
        return {**arguments, **options}
    scale = torch.tensor([KV_SCALE], device=q.device) if scale_on_device else KV_SCALE
    return {**arguments, "kv_cache": keys.div_(KV_SCALE).to(DTYPES["fp8"]), "kv_scale": scale, **options}
