"""The public sparse_mla."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES, require_optional_tensors, require_tensors
from ..attention.rows import Query, check_outputs, check_query, outputs_for, query_parts
from ..cache.checks import FP8_CACHES, check_scaled_cache, checked_scale, holds_scales
from ..cache.layout import ROPE, SCALED_WIDTH, WIDTH
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..signature import MAX_POSITIONS
from ..tensors import layouts, only_if_apart, require_tensor, rows_are_aligned, strides
from .reference import as_pages, reference
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

Attend = Callable[..., tuple[Tensor, Tensor]]

SCHEMA = "(Tensor q, Tensor? q_rope, Tensor kv, Tensor indices, float softmax_scale, Tensor(a!) out, Tensor(b!) lse)"


def check_inputs(q: Tensor, q_rope: Tensor | None, kv: Tensor, indices: Tensor) -> None:
    check_query(q, q_rope, ("tokens", "heads"))
    slots = ("pages", "page_size") if kv.dim() > 2 else ("slots",)
    if holds_scales(kv):
        check_scaled_cache("kv", kv, q.device, slots)
    elif kv.dtype in FP8_CACHES:
        raise ValueError(
            f"kv is e4m3 ({kv.dtype}), so it must be {SCALED_WIDTH} wide, but its shape is {list(kv.shape)}. "
            "append_mla fills such a cache."
        )
    else:
        require_tensor("kv", kv, [q.dtype], q.device, (*slots, WIDTH))
    require_tensor("indices", indices, [torch.int32], q.device, (len(q), "k"))


def describe_call(q: Tensor, q_rope: Tensor, kv: Tensor, indices: Tensor, out: Tensor, lse: Tensor) -> Call:
    """`q_rope` is `q` again for a joined query."""
    pages = as_pages(kv)
    return Call._make((
        q.shape[1], len(q), indices.shape[1], pages.shape[1], min(pages.shape[:2].numel(), MAX_POSITIONS),
        DTYPE_NAMES[q.dtype], DTYPE_NAMES[kv.dtype], int(holds_scales(kv)),
        all(map(rows_are_aligned, (q, q_rope, kv, out))), q_rope.shape[2] - ROPE,
        *strides(q)[:2], *strides(q_rope)[:2], *strides(pages)[:2], strides(indices)[0],
        *strides(out)[:2], *strides(lse),
    ))  # fmt: skip


def launcher(dispatcher: Dispatcher) -> Attend:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(
        q: Tensor, q_rope: Tensor | None, kv: Tensor, indices: Tensor, out: Tensor | None, lse: Tensor | None
    ) -> Run:
        check_inputs(q, q_rope, kv, indices)
        tensors = dict(zip(SIGNATURE.tensors, (q, q_rope, kv, indices, out, lse), strict=True))
        out, lse = outputs_for(q, out, lse)
        check_outputs(q, out, lse)
        run: Run = reference
        if q.is_cuda and q.numel() and kv.numel() and indices.numel():
            call = describe_call(q, q if q_rope is None else q_rope, kv, indices, out, lse)
            run = dispatcher.bind(call, q.get_device())
        return only_if_apart(run, tensors, ["out", "lse"])

    def launch(
        q: Query, kv: Tensor, indices: Tensor, softmax_scale: float,
        out: Tensor | None = None, lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        q, q_rope = query_parts(q)
        softmax_scale = checked_scale("softmax_scale", softmax_scale)
        key = layouts(q, q_rope, kv, indices, out, lse)
        run = memo.runs.get(key) or memo.remember(key, bind(q, q_rope, kv, indices, out, lse))
        out, lse = outputs_for(q, out, lse)
        run(q, q if q_rope is None else q_rope, kv, indices, out, lse, softmax_scale)
        return out, lse

    return launch


def define(dispatcher: Dispatcher) -> Attend:
    launch = launcher(dispatcher)

    def launch_flat(q: Tensor, q_rope: Tensor | None, *rest: Any) -> None:
        launch(q if q_rope is None else (q, q_rope), *rest)

    operator = register("sparse_mla", SCHEMA, launch_flat)

    def sparse_mla(
        q: Query,
        kv: Tensor,
        indices: Tensor,
        *,
        softmax_scale: float,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attends q [T, H, 576] to the slots of kv that indices [T, k] lists. Gives out [T, H, 512] and lse [T, H].

        `kv` is 16-bit [slots, 576] or uint8 [slots, 656], or either as [pages, page_size, width]. `q` may be the pair
        of its 512 and 64 channels. An index outside the cache is padding. A row with no key gives 0 and -inf.
        """
        require_tensors(kv=kv, indices=indices)
        require_optional_tensors(out=out, lse=lse)
        if not torch.compiler.is_compiling():
            return launch(q, kv, indices, softmax_scale, out, lse)
        q, q_rope = query_parts(q)
        out, lse = outputs_for(q, out, lse)
        operator(q.detach(), None if q_rope is None else q_rope.detach(), kv.detach(), indices, softmax_scale, out, lse)
        return out, lse

    return sparse_mla
