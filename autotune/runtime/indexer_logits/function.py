"""The public indexer_logits."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import require_optional_tensors, require_tensors
from ..cache.checks import FP8_CACHES
from ..cache.layout import INDEX_WIDTH
from ..dispatch import Dispatcher, Memo
from ..indexer.scores import check_columns, check_output, check_queries, logits_of
from ..library import register
from ..plans import Run
from ..tensors import layouts, only_if_apart, require_tensor, rows_are_aligned, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = "(Tensor q, Tensor k, Tensor k_scale, Tensor weights, Tensor starts, Tensor ends, Tensor(a!) out)"


def reference(
    q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, out: Tensor
) -> None:
    """It leaves NaN outside a row's range, so that code which reads there fails on the CPU too."""
    column = torch.arange(len(k), device=q.device)
    outside = (column < starts[:, None]) | (column >= ends[:, None])
    out.detach().copy_(logits_of(q, weights, k, k_scale)).masked_fill_(outside, torch.nan)


def check_inputs(q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> None:
    check_queries(q, ("tokens",))
    require_tensor("k", k, FP8_CACHES, q.device, ("keys", INDEX_WIDTH))
    check_columns("k", len(k))
    require_tensor("k_scale", k_scale, [torch.float32], q.device, (len(k),))
    require_tensor("weights", weights, [torch.float32], q.device, q.shape[:2])
    require_tensor("starts", starts, [torch.int32], q.device, (len(q),))
    require_tensor("ends", ends, [torch.int32], q.device, (len(q),))


def output_for(q: Tensor, k: Tensor, out: Tensor | None) -> Tensor:
    return q.new_empty((*q.shape[:1], *k.shape[:1]), dtype=torch.float32) if out is None else out


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(inputs: tuple[Tensor, ...], given: Tensor | None) -> Run:
        check_inputs(*inputs)
        q, k, _, weights, *_ = inputs
        check_output(out := output_for(q, k, given), q, len(k))
        if not out.numel():
            return lambda *_: None
        call = Call(
            q.shape[1], len(q), len(k), rows_are_aligned(q) and rows_are_aligned(k), strides(q)[0], strides(q)[1],
            strides(weights)[0], strides(k)[0], strides(out)[0],
        )  # fmt: skip
        run = dispatcher.bind(call, q.get_device()) if q.is_cuda else reference
        return only_if_apart(run, dict(zip(SIGNATURE.tensors, (*inputs, given), strict=True)), ["out"])

    def launch(
        q: Tensor, k: Tensor, k_scale: Tensor, weights: Tensor, starts: Tensor, ends: Tensor, out: Tensor | None = None
    ) -> Tensor:
        inputs = q, k, k_scale, weights, starts, ends
        key = layouts(*inputs, out)
        run = memo.runs.get(key) or memo.remember(key, bind(inputs, out))
        run(*inputs, out := output_for(q, k, out))
        return out

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = launcher(dispatcher)
    operator = register("indexer_logits", SCHEMA, launch)

    def indexer_logits(
        q: Tensor,
        k: Tensor,
        k_scale: Tensor,
        weights: Tensor,
        starts: Tensor,
        ends: Tensor,
        *,
        out: Tensor | None = None,
    ) -> Tensor:
        """Gives [T, L]: k_scale[j] * sum over h of weights[t, h] * max(0, q[t, h] @ k[j]).

        q [T, heads, 128] and k [L, 128] are e4m3. Row t holds junk outside columns `starts[t]` up to `ends[t]`.
        """
        require_tensors(q=q, k=k, k_scale=k_scale, weights=weights, starts=starts, ends=ends)
        require_optional_tensors(out=out)
        if not torch.compiler.is_compiling():
            return launch(q, k, k_scale, weights, starts, ends, out)
        out = output_for(q, k, out)
        operator(q.detach(), k.detach(), k_scale.detach(), weights.detach(), starts, ends, out)
        return out

    return indexer_logits
