"""The writes into the paged caches, and the copy out of one."""

import torch
from torch import Tensor

from ..formats import format_of
from ..ops import append_indexer_k, append_mla
from ..ops.gather_mla import OFFSETS, POSITIONS
from ..scalars import checked_scale
from .codes import E4M3, E4M3_MAX, indexer_parts, packed_rows, quantized, unpacked_rows


def require_pages_inside(name: str, pages: Tensor, count: int) -> None:
    if (outside := pages[(pages < 0) | (pages >= count)]).numel():
        raise ValueError(
            f"block_table names page {int(outside[0])} within a sequence's length, but {name} has {count} pages"
        )


def cpu_scale(kv_scale: Tensor | None, kv_factor: float) -> Tensor:
    """The float32 that the two parts of a Scale stand for."""
    scale = kv_factor if kv_scale is None else checked_scale("kv_scale", kv_scale.item())
    return torch.tensor(scale, dtype=torch.float32, device="cpu")


def append(
    latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor, kv_scale: Tensor | None, kv_factor: float
) -> None:
    if not len(slots):
        return
    append_mla.SLOTS.require_at_most(slots.long() + 1, kv_cache.shape[:2].numel())
    own, page_size, kept = format_of(kv_cache), kv_cache.shape[1], slots >= 0
    if not kept.any():
        return
    latent, k_rope, slots = latent[kept], k_rope[kept], slots[kept]
    rows = packed_rows(latent, k_rope) if own.holds_scales else torch.cat([latent, k_rope], 1)
    if own.is_fp8 and not own.holds_scales:
        rows = (rows.float() / cpu_scale(kv_scale, kv_factor)).clamp_(-E4M3_MAX, E4M3_MAX).to(E4M3)
    if own.is_fp8:
        rows, kv_cache = rows.view(torch.uint8), kv_cache.view(torch.uint8)
    kv_cache[slots // page_size, slots % page_size] = rows


def gather(
    kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, starts: Tensor | None, kv_scale: Tensor | None,
    out: Tensor, kv_factor: float,
) -> None:  # fmt: skip
    if not (len(out) and len(block_table)):
        return
    (pages, page_size, _), bounds, own = kv_cache.shape, cu_seqlens.long(), format_of(kv_cache)
    OFFSETS.require_ascending(bounds, len(out))
    row = torch.arange(int(bounds[0]), int(bounds[-1]), device=out.device)
    sequence = torch.searchsorted(bounds[1:-1].contiguous(), row, right=True)
    position = row - bounds[sequence] + (0 if starts is None else starts[sequence])
    if ((position < 0) | (position >= block_table.shape[1] * page_size)).any():
        raise POSITIONS.broken()
    page = block_table[sequence, position // page_size]
    if ((page < 0) | (page >= pages)).any():
        raise POSITIONS.broken()
    index = page, position % page_size
    if own.holds_scales:
        out[row] = unpacked_rows(kv_cache.view(torch.uint8)[index], out.dtype)
    elif own.is_fp8:
        stored = kv_cache.view(torch.uint8)[index].view(E4M3)
        out[row] = (stored.float() * cpu_scale(kv_scale, kv_factor)).to(out.dtype)
    else:
        out[row] = kv_cache[index]


def append_index(k: Tensor, k_cache: Tensor, slots: Tensor, ue8m0: bool) -> None:
    if not len(slots):
        return
    parts = indexer_parts(k_cache)
    pages, page_size, _ = parts[0].shape
    append_indexer_k.SLOTS.require_at_most(slots.long() + 1, pages * page_size)
    kept = slots >= 0
    if not kept.any():
        return
    for part, values in zip(parts, quantized(k[kept], ue8m0), strict=True):
        part[slots[kept] // page_size, slots[kept] % page_size] = values.view(torch.uint8)
