"""The indexer's cache for a caller who passes none.

It belongs to the memory of a kv_cache, and not to a layer or a tensor object: engines make a new view for each call,
a copy of a layer must find the same keys, and a graph needs it for as long as it needs that kv_cache.
"""

import weakref

import torch
from torch import Tensor, UntypedStorage

from ..cache.layout import INDEX_BYTES
from ..tensors import strides

_kept = weakref.WeakKeyDictionary[UntypedStorage, dict[tuple[int, ...], Tensor]]()


def kept_for(kv_cache: Tensor) -> Tensor:
    """uint8 [pages, page_size * 132], which starts as zeros."""
    (pages, page_size, _), views = kv_cache.shape, _kept.setdefault(kv_cache.untyped_storage(), {})
    steps = kv_cache.storage_offset(), *strides(kv_cache)[:2]
    view = pages, page_size, *(int(step) * kv_cache.itemsize for step in steps)
    if view in views:
        return views[view]
    if kv_cache.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "the layer has no indexer cache for this kv_cache yet, and a graph would clear a new one at every replay. "
            "Pass index_cache, or call layer.index_cache_for(kv_cache) before the capture."
        )
    with torch.inference_mode(False):  # so that a later call may write to it in any mode
        made = torch.zeros((pages, page_size * INDEX_BYTES), dtype=torch.uint8, device=kv_cache.device)
    return views.setdefault(view, made)


def follow(owner: Tensor, copy: Tensor) -> None:
    """A compiled graph may write to a copy of a pool, and hand that to its next call. Both then have the same keys."""
    _kept[copy.untyped_storage()] = _kept.setdefault(owner.untyped_storage(), {})
