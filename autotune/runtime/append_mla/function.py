"""The public append_mla: its argument checks and dispatch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_tensors
from ..cache.checks import check_cache, check_kv_scale, holds_scales, operator_scale, scale_parts
from ..cache.layout import LATENT, ROPE
from ..cache.store import store_rows
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layout, only_if_apart, require_no_self_overlap, require_tensor, rows_are_aligned, strides
from .signature import SIGNATURE, SLOTS, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = "(Tensor latent, Tensor k_rope, Tensor(a!) kv_cache, Tensor slots, Tensor? device_scale, float? host_scale)"


def reference(
    latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor, kv_scale: Tensor | None, kv_factor: float
) -> None:
    SLOTS.require_at_most(slots.long() + 1, kv_cache.shape[:2].numel())
    store_rows(latent, k_rope, kv_cache, slots, kv_scale, kv_factor)


def check_arguments(latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor) -> None:
    require_tensor("latent", latent, ACTIVATIONS, latent.device, ("tokens", LATENT))
    require_tensor("k_rope", k_rope, [latent.dtype], latent.device, (len(latent), ROPE))
    check_cache(kv_cache, latent)
    require_no_self_overlap("kv_cache", kv_cache)
    require_tensor("slots", slots, [torch.int32], latent.device, (len(latent),))


def describe_call(latent: Tensor, k_rope: Tensor, kv_cache: Tensor, kv_scale: Tensor | None) -> Call:
    (pages, page_size, _), aligned = kv_cache.shape, all(map(rows_are_aligned, (latent, k_rope, kv_cache)))
    page_stride, slot_stride, _ = strides(kv_cache)
    return Call(
        len(latent), max(page_size, 1), pages if page_size else 0,
        DTYPE_NAMES[latent.dtype], DTYPE_NAMES[kv_cache.dtype], kv_cache.itemsize,
        aligned, kv_scale is not None, strides(latent)[0], strides(k_rope)[0], page_stride, slot_stride,
        holds_scales(kv_cache),
    )  # fmt: skip


def launcher(dispatcher: Dispatcher) -> Callable[..., None]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor, kv_scale: float | Tensor | None) -> Run:
        check_arguments(latent, k_rope, kv_cache, slots)
        check_kv_scale(kv_cache, kv_scale)
        if not latent.numel():
            return lambda *_: None
        scale, _ = scale_parts(kv_scale)
        tensors = dict(zip(SIGNATURE.tensors, (latent, k_rope, kv_cache, slots, scale), strict=True))
        call = describe_call(latent, k_rope, kv_cache, scale)
        run = dispatcher.bind(call, latent.get_device()) if latent.is_cuda else reference
        return only_if_apart(run, tensors, ["kv_cache"])

    def launch(
        latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor, kv_scale: float | Tensor | None = None
    ) -> None:
        scale, factor = scale_parts(kv_scale)
        tensors = latent, k_rope, kv_cache, slots
        key = *map(layout, tensors), kv_scale is None if scale is None else layout(scale)
        run = memo.runs.get(key) or memo.remember(key, bind(*tensors, kv_scale))
        run(*tensors, scale, factor)

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., None]:
    launch = launcher(dispatcher)

    def launch_flat(*arguments: Any) -> None:
        *tensors, device_scale, host_scale = arguments
        launch(*tensors, host_scale if device_scale is None else device_scale)

    operator = register("append_mla", SCHEMA, launch_flat)

    def append_mla(
        latent: Tensor, k_rope: Tensor, kv_cache: Tensor, slots: Tensor, *, kv_scale: float | Tensor | None = None
    ) -> None:
        """Stores latent [T, 512] and k_rope [T, 64] as rows of kv_cache [pages, page_size, 576].

        Token t goes to slot `slots[t]`, which is page * page_size + offset. One whose slot is negative is skipped,
        and each other needs a slot of its own in the cache. An e4m3 cache needs `kv_scale`, and stores
        clamp(x / kv_scale, -448, 448) rounded to nearest even. A uint8 cache that is 656 wide holds its own scales.
        """
        require_tensors(latent=latent, k_rope=k_rope, kv_cache=kv_cache, slots=slots)
        if not torch.compiler.is_compiling():
            return launch(latent, k_rope, kv_cache, slots, kv_scale)
        return operator(latent.detach(), k_rope.detach(), kv_cache, slots, *operator_scale(kv_scale))

    return append_mla
