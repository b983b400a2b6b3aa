"""The write into a cache of any kind, in PyTorch, for CPU tensors."""

import torch
from torch import Tensor

from .checks import FP8_CACHES, cpu_scale, holds_scales
from .scaled import E4M3_MAX, packed_rows


def store_rows(
    latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor, kv_scale: Tensor | None, kv_factor: float
) -> None:
    page_size, kept = kv_cache.shape[1], slots >= 0
    if not kept.any():
        return
    latent, k_rope, slots, cache = latent.detach()[kept], k_rope.detach()[kept], slots[kept], kv_cache.detach()
    with torch.autocast(latent.device.type, enabled=False):
        rows = packed_rows(latent, k_rope) if holds_scales(cache) else torch.cat([latent, k_rope], 1)
    if cache.dtype in FP8_CACHES and not holds_scales(cache):
        rows = (rows.float() / cpu_scale(kv_scale, kv_factor)).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)
    if cache.dtype in FP8_CACHES:
        rows, cache = rows.view(torch.uint8), cache.view(torch.uint8)
    cache[slots // page_size, slots % page_size] = rows
