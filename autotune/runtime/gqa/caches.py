"""The checks of a pair of caches [batch, kv_heads, capacity, head_dim], and of the scales of INT8 ones."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..tensors import require_tensor


def check_caches(
    k_cache: Tensor, v_cache: Tensor, dtypes: Collection[torch.dtype], tokens: Tensor, kv_heads: int | str = "kv_heads"
) -> None:
    """`tokens` is the call's first argument, [batch, q_len, heads, head_dim]."""
    require_tensor("k_cache", k_cache, dtypes, tokens.device, (len(tokens), kv_heads, "capacity", tokens.shape[3]))
    require_tensor("v_cache", v_cache, [k_cache.dtype], tokens.device, k_cache.shape)


def check_scales(k_cache: Tensor, **scales: Tensor | None) -> None:
    _, kv_heads, _, head_dim = k_cache.shape
    for name, scale in scales.items():
        if k_cache.dtype != torch.int8:
            if scale is not None:
                raise ValueError(f"{name} is only for an int8 cache, but k_cache is {k_cache.dtype}. Leave it out.")
        elif scale is None:
            raise ValueError(f"k_cache is int8, so the call needs {name}. Pass float32 [{kv_heads}, {head_dim}].")
        else:
            require_tensor(name, scale, [torch.float32], k_cache.device, (kv_heads, head_dim))


def require_positive(**scales: Tensor | None) -> None:
    """For references, which can afford to look at the scales."""
    for name, scale in scales.items():
        if scale is not None and (bad := scale[~((scale > 0) & scale.isfinite())]).numel():
            raise ValueError(f"{name} must be positive and finite, but it holds {bad[0].item()}")
