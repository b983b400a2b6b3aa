"""Reads and writes the rows of the layer's caches by slot, in plain torch and whatever their format."""

import torch
from torch import Tensor

from ..runtime.formats import MLA, format_of
from ..runtime.reference.codes import E4M3, indexer_parts, packed_rows, quantized, unpacked_rows


def slots_of(block_table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """The last axes of the two are a sequence's pages and some of its positions."""
    return block_table.gather(-1, positions // page_size).long() * page_size + positions % page_size


def read_keys(kv_cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    if kv_cache.dtype == E4M3:
        return kv_cache.view(torch.uint8).flatten(0, 1)[slots].view(E4M3).to(dtype)
    rows = kv_cache.flatten(0, 1)[slots]
    return unpacked_rows(rows, dtype) if format_of(kv_cache).holds_scales else rows.to(dtype)


def as_cached(keys: Tensor, kv_cache: Tensor) -> Tensor:
    """Rows that can be copied into that cache."""
    return packed_rows(keys[..., : MLA.latent], keys[..., MLA.latent :]) if format_of(kv_cache).holds_scales else keys


def read_index_keys(index_cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    codes, scales = (part[slots // part.shape[1], slots % part.shape[1]] for part in indexer_parts(index_cache))
    return codes.view(E4M3).to(dtype).mul_(scales.view(torch.float32))


def write_index_keys(index_cache: Tensor, slots: Tensor, keys: Tensor) -> None:
    for part, new in zip(indexer_parts(index_cache), quantized(keys, ue8m0=False), strict=True):
        part[slots // part.shape[1], slots % part.shape[1]] = new.contiguous().view(torch.uint8)
