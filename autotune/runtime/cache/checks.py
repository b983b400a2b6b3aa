"""The checks of a cache and its scale."""

from typing import Any

import torch
from torch import Tensor

from ..arguments import require_real
from ..tensors import ALIGNMENT, require_tensor, rows_are_aligned, strides
from .layout import INDEX_BYTES, SCALED_WIDTH, WIDTH

FP8_CACHES = (torch.float8_e4m3fn, torch.uint8)
LEAST_SCALE, MOST_SCALE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def holds_scales(kv_cache: Tensor) -> bool:
    return kv_cache.shape[-1:] == (SCALED_WIDTH,)


def check_cache(kv_cache: Tensor, activations: Tensor) -> None:
    if holds_scales(kv_cache):
        check_scaled_cache("kv_cache", kv_cache, activations.device, ("pages", "page_size"))
    else:
        dtypes = (activations.dtype, *FP8_CACHES)
        require_tensor("kv_cache", kv_cache, dtypes, activations.device, ("pages", "page_size", WIDTH))


def check_scaled_cache(name: str, cache: Tensor, device: torch.device, slots: tuple[str, ...]) -> None:
    require_tensor(name, cache, FP8_CACHES, device, (*slots, SCALED_WIDTH))
    if cache.numel() and not rows_are_aligned(cache):
        raise ValueError(f"each row of {name} must start on a {ALIGNMENT}-byte boundary. Pass {name}.clone().")


def check_indexer_cache(k_cache: Tensor, device: torch.device, name: str = "k_cache") -> int:
    """Gives its page size. Engines label a page [page_size, 132] or [page_size, 1, 132], which is as good as flat."""
    labelled = {3: ("page_size", INDEX_BYTES), 4: ("page_size", 1, INDEX_BYTES)}
    page = labelled.get(k_cache.dim(), (f"page_size * {INDEX_BYTES}",))
    require_tensor(name, k_cache, FP8_CACHES, device, ("pages", *page))
    page_size, rest = divmod(k_cache.shape[1:].numel(), INDEX_BYTES)
    if rest:
        raise ValueError(f"a page of {name} must have {INDEX_BYTES} bytes for each key, but it has {k_cache.shape[1]}")
    if k_cache.numel() and (not k_cache[0].is_contiguous() or (k_cache.data_ptr() | strides(k_cache)[0]) % 4):
        raise ValueError(f"each page of {name} must be contiguous and start on a 4-byte boundary. Pass a copy.")
    return page_size


def require_pages_inside(name: str, pages: Tensor, count: int) -> None:
    """For references, which can afford to look at the table's entries."""
    if (outside := pages[(pages < 0) | (pages >= count)]).numel():
        raise ValueError(
            f"block_table names page {int(outside[0])} within a sequence's length, but {name} has {count} pages"
        )


def checked_scale(name: str, value: Any) -> float:
    require_real(name, value)
    if value < LEAST_SCALE or not value <= MOST_SCALE:
        raise ValueError(f"{name} must be positive and finite as a float32, but it is {value}")
    return float(value)


def check_kv_scale(kv_cache: Tensor, kv_scale: float | Tensor | None) -> None:
    if holds_scales(kv_cache) and kv_scale is not None:
        raise ValueError(f"kv_cache is {SCALED_WIDTH} wide, so it holds its own scales. Leave kv_scale out.")
    if kv_cache.dtype in FP8_CACHES and kv_scale is None and not holds_scales(kv_cache):
        raise ValueError(f"kv_cache is e4m3 ({kv_cache.dtype}), so it needs kv_scale. Pass 1.0 if it is not scaled.")
    if kv_cache.dtype not in FP8_CACHES and kv_scale is not None:
        raise ValueError(f"kv_scale is only for an e4m3 cache, but kv_cache is {kv_cache.dtype}. Leave it out.")
    if isinstance(kv_scale, Tensor):
        check_scalar("kv_scale", kv_scale, kv_cache.device)


def check_scalar(name: str, scale: Tensor, device: torch.device) -> None:
    if scale.numel() != 1:
        raise ValueError(f"{name} must hold one number, but its shape is {list(scale.shape)}")
    require_tensor(name, scale, [torch.float32], device, scale.shape)


def scale_parts(scale: float | Tensor | None, name: str = "kv_scale") -> tuple[Tensor | None, float]:
    """As a kernel takes it: the device's scalar or None, and the host's factor or 1."""
    if scale is None or isinstance(scale, Tensor):
        return scale, 1.0
    return None, checked_scale(name, scale)


def operator_scale(scale: float | Tensor | None) -> tuple[Tensor | None, float | None]:
    """As a registered operator takes it, since no type of a schema is both a tensor and a float."""
    return (scale.detach(), None) if isinstance(scale, Tensor) else (None, scale)


def cpu_scale(kv_scale: Tensor | None, kv_factor: float) -> Tensor:
    """The float32 that those two parts stand for."""
    scale = kv_factor if kv_scale is None else checked_scale("kv_scale", kv_scale.item())
    return torch.tensor(scale, dtype=torch.float32, device="cpu")
