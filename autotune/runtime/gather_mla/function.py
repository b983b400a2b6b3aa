"""The public gather_mla: argument checks and the CPU reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import ACTIVATIONS, DTYPE_NAMES, require_optional_tensors, require_tensors
from ..cache.checks import FP8_CACHES, check_cache, check_kv_scale, cpu_scale, holds_scales, operator_scale, scale_parts
from ..cache.layout import WIDTH
from ..cache.scaled import unpacked_rows
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layout, only_if_apart, require_no_self_overlap, require_tensor, rows_are_aligned, strides
from .signature import OFFSETS, POSITIONS, SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = (
    "(Tensor kv_cache, Tensor block_table, Tensor cu_seqlens, Tensor? starts, "
    "Tensor? device_scale, float? host_scale, Tensor(a!) out)"
)


def reference(
    kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, starts: Tensor | None, kv_scale: Tensor | None,
    out: Tensor, kv_factor: float,
) -> None:  # fmt: skip
    (pages, page_size, _), bounds, out = kv_cache.shape, cu_seqlens.long(), out.detach()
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
    if holds_scales(kv_cache):
        out[row] = unpacked_rows(kv_cache.view(torch.uint8)[index], out.dtype)
    elif kv_cache.dtype in FP8_CACHES:
        stored = kv_cache.view(torch.uint8)[index].view(torch.float8_e4m3fn)
        out[row] = (stored.float() * cpu_scale(kv_scale, kv_factor)).to(out.dtype)
    else:
        out[row] = kv_cache.detach()[index]


def check_arguments(
    kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, starts: Tensor | None, out: Tensor
) -> None:
    device = kv_cache.device
    require_tensor("out", out, [kv_cache.dtype] if kv_cache.dtype in ACTIVATIONS else ACTIVATIONS, device, ("T", WIDTH))
    require_no_self_overlap("out", out)
    check_cache(kv_cache, out)
    require_tensor("block_table", block_table, [torch.int32], device, ("batch", "max_pages"))
    require_tensor("cu_seqlens", cu_seqlens, [torch.int32], device, (len(block_table) + 1,))
    if starts is not None:
        require_tensor("starts", starts, [torch.int32], device, (len(block_table),))


def describe_call(
    kv_cache: Tensor, block_table: Tensor, starts: Tensor | None, kv_scale: Tensor | None, out: Tensor
) -> Call:
    (pages, page_size, _), (batch, table_width) = kv_cache.shape, block_table.shape
    page_stride, slot_stride, _ = strides(kv_cache)
    return Call(
        len(out), batch, max(page_size, 1), pages if page_size else 0, table_width,
        DTYPE_NAMES[out.dtype], DTYPE_NAMES[kv_cache.dtype], kv_cache.itemsize,
        rows_are_aligned(kv_cache) and rows_are_aligned(out), starts is not None, kv_scale is not None,
        page_stride, slot_stride, strides(block_table)[0], strides(out)[0], holds_scales(kv_cache),
    )  # fmt: skip


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(
        kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, starts: Tensor | None,
        kv_scale: float | Tensor | None, out: Tensor,
    ) -> Run:  # fmt: skip
        check_arguments(kv_cache, block_table, cu_seqlens, starts, out)
        check_kv_scale(kv_cache, kv_scale)
        if not (len(out) and len(block_table)):
            return lambda *_: None
        scale, _ = scale_parts(kv_scale)
        tensors = dict(zip(SIGNATURE.tensors, (kv_cache, block_table, cu_seqlens, starts, scale, out), strict=True))
        call = describe_call(kv_cache, block_table, starts, scale, out)
        run = dispatcher.bind(call, out.get_device()) if out.is_cuda else reference
        return only_if_apart(run, tensors, ["out"])

    def launch(
        kv_cache: Tensor, block_table: Tensor, cu_seqlens: Tensor, starts: Tensor | None = None,
        kv_scale: float | Tensor | None = None, *, out: Tensor,
    ) -> Tensor:  # fmt: skip
        scale, factor = scale_parts(kv_scale)
        key = (
            layout(kv_cache), layout(block_table), layout(cu_seqlens), starts is None or layout(starts),
            kv_scale is None if scale is None else layout(scale), layout(out),
        )  # fmt: skip
        run = memo.runs.get(key) or memo.remember(key, bind(kv_cache, block_table, cu_seqlens, starts, kv_scale, out))
        run(kv_cache, block_table, cu_seqlens, starts, scale, out, factor)
        return out

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = launcher(dispatcher)

    def launch_flat(*arguments: Any) -> None:
        *tensors, device_scale, host_scale, out = arguments
        launch(*tensors, host_scale if device_scale is None else device_scale, out=out)

    operator = register("gather_mla", SCHEMA, launch_flat)

    def gather_mla(
        kv_cache: Tensor,
        block_table: Tensor,
        cu_seqlens: Tensor,
        *,
        starts: Tensor | None = None,
        kv_scale: float | Tensor | None = None,
        out: Tensor,
    ) -> Tensor:
        """Copies cached rows into out [T, 576], and returns it. An e4m3 cache needs `kv_scale`, and is scaled by it.

        Rows `cu_seqlens[b]` up to `cu_seqlens[b + 1]` get sequence b from position `starts[b]` on, by default 0.
        Other rows are left as they are. A uint8 cache that is 656 wide holds its own scales.
        """
        require_tensors(kv_cache=kv_cache, block_table=block_table, cu_seqlens=cu_seqlens, out=out)
        require_optional_tensors(starts=starts)
        if not torch.compiler.is_compiling():
            return launch(kv_cache, block_table, cu_seqlens, starts, kv_scale, out=out)
        operator(kv_cache.detach(), block_table, cu_seqlens, starts, *operator_scale(kv_scale), out)
        return out

    return gather_mla
