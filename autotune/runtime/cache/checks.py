"""The checks of a cache and its scale."""

import numbers
from typing import Any

import torch
from torch import Tensor

from ..tensors import require_tensor
from .layout import WIDTH

FP8_CACHES = (torch.float8_e4m3fn, torch.uint8)
SPARSE_WIDTH = 656  # bytes of a token in sparse attention's cache, which holds its own scales
LEAST_SCALE, MOST_SCALE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def check_cache(kv_cache: Tensor, activations: Tensor) -> None:
    if kv_cache.shape[-1:] == (SPARSE_WIDTH,):
        raise ValueError(
            f"kv_cache is {SPARSE_WIDTH} wide, the layout with a scale for every 128 channels, which is not supported. "
            f"Use a cache that is {WIDTH} wide: 16-bit, or e4m3 with kv_scale."
        )
    dtypes = (activations.dtype, *FP8_CACHES)
    require_tensor("kv_cache", kv_cache, dtypes, activations.device, ("pages", "page_size", WIDTH))


def checked_scale(name: str, value: Any) -> float:
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a float, not {type(value).__name__}")
    if value < LEAST_SCALE or not value <= MOST_SCALE:
        raise ValueError(f"{name} must be positive and finite as a float32, but it is {value}")
    return float(value)


def check_kv_scale(kv_cache: Tensor, kv_scale: float | Tensor | None) -> None:
    if kv_cache.dtype in FP8_CACHES and kv_scale is None:
        raise ValueError(f"kv_cache is e4m3 ({kv_cache.dtype}), so it needs kv_scale. Pass 1.0 if it is not scaled.")
    if kv_cache.dtype not in FP8_CACHES and kv_scale is not None:
        raise ValueError(f"kv_scale is only for an e4m3 cache, but kv_cache is {kv_cache.dtype}. Leave it out.")
    if isinstance(kv_scale, Tensor):
        if kv_scale.numel() != 1:
            raise ValueError(f"kv_scale must hold one number, but its shape is {list(kv_scale.shape)}")
        require_tensor("kv_scale", kv_scale, [torch.float32], kv_cache.device, kv_scale.shape)


def scale_parts(kv_scale: float | Tensor | None) -> tuple[Tensor | None, float]:
    """As a kernel takes it: the device's scalar or None, and the host's factor or 1."""
    if kv_scale is None or isinstance(kv_scale, Tensor):
        return kv_scale, 1.0
    return None, checked_scale("kv_scale", kv_scale)


def cpu_scale(kv_scale: Tensor | None, kv_factor: float) -> Tensor:
    """The float32 that those two parts stand for."""
    scale = kv_factor if kv_scale is None else checked_scale("kv_scale", kv_scale.item())
    return torch.tensor(scale, dtype=torch.float32, device="cpu")
