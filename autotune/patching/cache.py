"""Puts our pages inside a cache of transformers, so that whoever holds that object sees them."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicCache, StaticCache

from .pages import Kind, Pages


class LatentLayer(CacheLayerMixin):  # type: ignore[misc]
    """A cache passes each request on to all its layers. These share their pages, so only the first acts."""

    is_sliding, is_croppable = False, True

    def __init__(self, pages: Pages, is_first: bool) -> None:
        super().__init__()
        self.pages, self.is_first, self.is_initialized = pages, is_first, True

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError("this cache belongs to a patched model, and stock attention cannot use it. Start a new cache.")

    lazy_initialization = update

    def get_seq_length(self) -> int:
        return self.pages.settle()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        if self.is_first:
            self.pages.crop(0)

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number drops that many columns, and a positive one keeps that many."""
        if self.is_first and (count := int(tokens_to_remove)):
            self.pages.crop(count if count > 0 else max(self.pages.settle() + count, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_first:
            self.pages.select(indices)

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.pages.batch).repeat_interleave(repeats))


def pages_of(cache: Cache, kind: Kind) -> Pages:
    """An empty cache is converted in place. A static one asks for CUDA graphs."""
    if type(cache) not in (DynamicCache, StaticCache) or cache.offloading:
        offloading = "an offloading " if getattr(cache, "offloading", False) else "a "
        raise ValueError(
            f"a patched model cannot use {offloading}{type(cache).__name__}. Pass a DynamicCache, a StaticCache or "
            "none, and leave cache_implementation out or make it 'static'."
        )
    if cache.layers and isinstance(first := cache.layers[0], LatentLayer):
        if first.pages.kind != kind:
            raise ValueError(f"the cache has {first.pages.kind}, but the model has {kind}. Start a new cache.")
        return first.pages
    if cache.get_seq_length():
        raise ValueError("stock attention filled this cache, and a patched model cannot read it. Start a new cache.")
    pages = Pages(kind, cache.get_max_length() if type(cache) is StaticCache else 0)
    cache.layers = [LatentLayer(pages, index == 0) for index in range(kind.layers)]
    cache.layer_class_to_replicate = None
    return pages
