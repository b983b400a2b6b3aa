"""The public append_indexer_k: argument checks and the CPU reference."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_tensors
from ..cache.checks import check_indexer_cache
from ..cache.layout import INDEX_WIDTH
from ..cache.scaled import indexer_parts, quantized
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, rows_are_aligned, strides
from .signature import SIGNATURE, SLOTS, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = "(Tensor k, Tensor(a!) k_cache, Tensor slots, bool ue8m0)"


def reference(ue8m0: bool, k: Tensor, k_cache: Tensor, slots: Tensor) -> None:
    parts = indexer_parts(k_cache)
    pages, page_size, _ = parts[0].shape
    SLOTS.require_at_most(slots.long() + 1, pages * page_size)
    kept = slots >= 0
    if not kept.any():
        return
    for part, values in zip(parts, quantized(k[kept], ue8m0), strict=True):
        part[slots[kept] // page_size, slots[kept] % page_size] = values.view(torch.uint8)


def launcher(dispatcher: Dispatcher) -> Callable[..., None]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(k: Tensor, k_cache: Tensor, slots: Tensor, ue8m0: bool) -> Run:
        require_tensor("k", k, ACTIVATIONS, k.device, ("tokens", INDEX_WIDTH))
        page_size = check_indexer_cache(k_cache, k.device)
        require_no_self_overlap("k_cache", k_cache)
        require_tensor("slots", slots, [torch.int32], k.device, (len(k),))
        if not k.numel():
            return lambda *_: None
        aligned, steps = rows_are_aligned(k) and rows_are_aligned(k_cache.flatten(1)), (strides(k), strides(k_cache))
        pages = (page_size, len(k_cache)) if page_size else (1, 0)
        call = Call(len(k), *pages, DTYPE_NAMES[k.dtype], ue8m0, aligned, steps[0][0], steps[1][0])
        run = dispatcher.bind(call, k.get_device()) if k.is_cuda else functools.partial(reference, ue8m0)
        return only_if_apart(run, {"k": k, "k_cache": k_cache, "slots": slots}, ["k_cache"])

    def launch(k: Tensor, k_cache: Tensor, slots: Tensor, ue8m0: bool = False) -> None:
        key = layouts(k, k_cache, slots), bool(ue8m0)
        run = memo.runs.get(key) or memo.remember(key, bind(k, k_cache, slots, bool(ue8m0)))
        run(k, k_cache, slots)

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., None]:
    launch = launcher(dispatcher)
    operator = register("append_indexer_k", SCHEMA, launch)

    def append_indexer_k(k: Tensor, k_cache: Tensor, slots: Tensor, *, ue8m0: bool = False) -> None:
        """Quantises k [T, 128] as `quantize_fp8` does, into k_cache [pages, page_size * 132].

        Token t goes to slot `slots[t]`, which is page * page_size + offset. One whose slot is negative is skipped,
        and each other needs a slot of its own in the cache.
        """
        require_tensors(k=k, k_cache=k_cache, slots=slots)
        if not torch.compiler.is_compiling():
            return launch(k, k_cache, slots, ue8m0)
        return operator(k.detach(), k_cache, slots, ue8m0)

    return append_indexer_k
