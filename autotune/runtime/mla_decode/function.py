"""The public mla_decode."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import checked_size
from ..attention.rows import Query, check_outputs, outputs_for, query_parts
from ..attention.softmax import see_no_key
from ..cache.checks import check_kv_scale, checked_scale, cpu_scale, operator_scale, scale_parts
from ..cache.layout import LATENT, ROPE
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layout, only_if_apart
from . import checks
from .invariant import bind_invariant
from .reference import lone_pieces, pieces
from .signature import LENGTHS, SIGNATURE

__all__ = ["SIGNATURE", "define", "launcher"]

Attend = Callable[..., tuple[Tensor, Tensor]]

SCHEMA = (
    "(Tensor q, Tensor? q_rope, Tensor kv_cache, Tensor block_table, Tensor seq_lens, float softmax_scale, "
    "bool causal, Tensor? device_scale, float? host_scale, SymInt? max_seq_len, Tensor(a!) out, Tensor(b!) lse, "
    "bool batch_invariant)"
)


def reference(
    causal: bool, kv_len: int,
    q: Tensor, q_rope: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, kv_scale: Tensor | None,
    out: Tensor, lse: Tensor, softmax_scale: float, kv_factor: float, batch_invariant: bool = False,
) -> None:  # fmt: skip
    """With no row or no key it only fills the outputs, which is as good on a GPU."""
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        if not (kv_len and out.numel()):
            see_no_key(LENGTHS, seq_lens, kv_len, out, lse)
            return
        LENGTHS.require_at_most(seq_lens, kv_len)
        out.zero_()
        lse.fill_(-torch.inf)
        joined, lengths = torch.cat([q[..., :LATENT], q_rope[..., -ROPE:]], -1), seq_lens.clamp(min=0)
        scale = float(cpu_scale(kv_scale, kv_factor))
        attend = lone_pieces if batch_invariant else pieces
        for piece in attend(joined, kv_cache, block_table, lengths, softmax_scale, scale, causal):
            piece.put(out, piece.out)
            piece.put(lse, piece.lse)


def launcher(dispatcher: Dispatcher) -> Attend:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(
        q: Tensor, q_rope: Tensor | None, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, causal: bool,
        kv_scale: float | Tensor | None, max_seq_len: int | None, out: Tensor | None, lse: Tensor | None,
        batch_invariant: bool,
    ) -> Run:  # fmt: skip
        checks.check_inputs(q, q_rope, kv_cache, block_table, seq_lens)
        check_kv_scale(kv_cache, kv_scale)
        given = [name for name, tensor in (("out", out), ("lse", lse)) if tensor is not None]
        out, lse = outputs_for(q, out, lse)
        check_outputs(q, out, lse)
        scale, _ = scale_parts(kv_scale)
        tensors = q, q_rope, kv_cache, block_table, seq_lens, scale, out, lse
        kv_len = checks.length_bound(kv_cache, block_table, max_seq_len)
        run: Run = functools.partial(reference, bool(causal), kv_len, batch_invariant=batch_invariant)
        if q.is_cuda and q.numel() and kv_len:
            rope = q if q_rope is None else q_rope
            call = checks.describe_call(q, rope, kv_cache, block_table, scale, out, lse, causal, kv_len)
            index = q.get_device()
            run = bind_invariant(dispatcher, call, index) if batch_invariant else dispatcher.bind(call, index)
        return only_if_apart(run, dict(zip(SIGNATURE.tensors, tensors, strict=True)), given)

    def launch(
        q: Query, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, softmax_scale: float, causal: bool = True,
        kv_scale: float | Tensor | None = None, max_seq_len: int | None = None,
        out: Tensor | None = None, lse: Tensor | None = None, batch_invariant: bool = False,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        q, q_rope = query_parts(q)
        softmax_scale = checked_scale("softmax_scale", softmax_scale)
        scale, factor = scale_parts(kv_scale)
        bound = None if max_seq_len is None else checked_size("max_seq_len", max_seq_len)
        key = (
            layout(q), q_rope is None or layout(q_rope), layout(kv_cache), layout(block_table), layout(seq_lens),
            causal, bound, kv_scale is None if scale is None else layout(scale),
            out is None or layout(out), lse is None or layout(lse), batch_invariant,
        )  # fmt: skip
        run = memo.runs.get(key) or memo.remember(
            key, bind(q, q_rope, kv_cache, block_table, seq_lens, causal, kv_scale, bound, out, lse, batch_invariant)
        )
        out, lse = outputs_for(q, out, lse)
        run(q, q if q_rope is None else q_rope, kv_cache, block_table, seq_lens, scale, out, lse, softmax_scale, factor)
        return out, lse

    return launch


def define(dispatcher: Dispatcher) -> Attend:
    launch = launcher(dispatcher)

    def launch_flat(
        q: Tensor, q_rope: Tensor | None, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor,
        softmax_scale: float, causal: bool, device_scale: Tensor | None, host_scale: float | None, *rest: Any,
    ) -> None:  # fmt: skip
        query, kv_scale = q if q_rope is None else (q, q_rope), host_scale if device_scale is None else device_scale
        launch(query, kv_cache, block_table, seq_lens, softmax_scale, causal, kv_scale, *rest)

    operator = register("mla_decode", SCHEMA, launch_flat)

    def mla_decode(
        q: Query,
        kv_cache: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        softmax_scale: float,
        causal: bool = True,
        kv_scale: float | Tensor | None = None,
        max_seq_len: int | None = None,
        batch_invariant: bool = False,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attends q [B, S, H, 576] to kv_cache [pages, page_size, 576]. Gives out [B, S, H, 512] and lse [B, S, H].

        `q` may be the pair of its 512 and 64 channels. `seq_lens` counts the S new tokens too, and may not pass
        `max_seq_len`. An e4m3 cache needs `kv_scale`. A row that sees no key gives 0 and -inf. No gradient is recorded.
        With `batch_invariant=True`, a row's bits do not depend on the other sequences, on S or on `max_seq_len`.
        """
        checks.require_types(kv_cache, block_table, seq_lens, out, lse)
        if not torch.compiler.is_compiling():
            options = softmax_scale, causal, kv_scale, max_seq_len
            return launch(q, kv_cache, block_table, seq_lens, *options, out, lse, batch_invariant)
        q, q_rope = query_parts(q)
        out, lse = outputs_for(q, out, lse)
        inputs = q.detach(), None if q_rope is None else q_rope.detach(), kv_cache.detach(), block_table, seq_lens
        operator(*inputs, softmax_scale, causal, *operator_scale(kv_scale), max_seq_len, out, lse, batch_invariant)
        return out, lse

    return mla_decode
