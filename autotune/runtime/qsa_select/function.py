"""The public qsa_select: for each chunk of rows, qsa_scores, topk_indices, and then blocks into tokens."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import require_optional_tensors, require_tensors
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..qsa.inputs import Inputs, checked_bound, checked_eps
from ..qsa.reference import expand
from ..qsa.sizes import BUDGET, EPS, RATIO
from ..qsa_scores.function import bind_rows, columns_for
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, strides
from ..topk_indices.function import launcher as topk_launcher
from .chunks import buffers_for, checked_sizes, chunks, scratch_bytes
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher", "scratch_bytes"]

SCHEMA = (
    "(Tensor q, Tensor block_keys, Tensor cu_seqlens, Tensor seq_lens, Tensor norm_weight, Tensor cos, Tensor sin, "
    "SymInt budget, SymInt ratio, float eps, SymInt? max_seq_len, Tensor(a!) out)"
)


def output_for(q: Tensor, budget: int, ratio: int, out: Tensor | None) -> Tensor:
    return q.new_empty((*q.shape[:1], budget + ratio - 1), dtype=torch.int32) if out is None else out


def launcher(dispatcher: Dispatcher, scoring: Dispatcher, topk: Dispatcher) -> Callable[..., Tensor]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo, choose = Memo(), topk_launcher(topk)

    def bind_chunk(inputs: Inputs, rows: range, budget: int, ratio: int, bound: int, out_stride: int) -> Run:
        columns, k = columns_for(inputs.block_keys, ratio, bound), budget // ratio
        score = bind_rows(scoring, inputs, rows, ratio, bound, columns)
        write: Run = functools.partial(expand, ratio)
        if inputs.x.is_cuda:
            write = dispatcher.bind(Call(len(rows), budget, ratio, out_stride), inputs.x.get_device())

        def run(given: list[Tensor], out: Tensor, eps: float) -> None:
            scores, ends, lengths, blocks = buffers_for(out, len(rows), columns, k)
            score(*given, scores, ends, lengths, eps)
            write(choose(scores, ends, k, out=blocks), lengths, out[rows.start : rows.stop])

        return run

    def bind(inputs: Inputs, given: Tensor | None, budget: int, ratio: int, bound: int) -> Run:
        inputs.check("q", "tokens", "heads")
        q, out = inputs.x, output_for(inputs.x, budget, ratio, given)
        require_tensor("out", out, [torch.int32], q.device, (len(q), budget + ratio - 1))
        require_no_self_overlap("out", out)
        parts = chunks(len(q), columns_for(inputs.block_keys, ratio, bound), budget // ratio)
        steps = [bind_chunk(inputs, rows, budget, ratio, bound, strides(out)[0]) for rows in parts]

        def run(*arguments: Any) -> None:
            *tensors, out, eps = arguments
            for step in steps:
                step(tensors, out, eps)

        names = "q", *Inputs._fields[1:], "out"
        return only_if_apart(run, dict(zip(names, (*inputs, given), strict=True)), ["out"])

    def launch(
        q: Tensor, block_keys: Tensor, cu_seqlens: Tensor, seq_lens: Tensor, norm_weight: Tensor, cos: Tensor,
        sin: Tensor, budget: int = BUDGET, ratio: int = RATIO, eps: float = EPS, max_seq_len: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        inputs = Inputs(q, block_keys, cu_seqlens, seq_lens, norm_weight, cos, sin)
        sizes, bound = checked_sizes(budget, ratio), checked_bound(max_seq_len)
        key = layouts(*inputs, out), sizes, bound
        run = memo.runs.get(key) or memo.remember(key, bind(inputs, out, *sizes, bound))
        run(*inputs, out := output_for(q, *sizes, out), checked_eps(eps))
        return out

    return launch


def define(dispatcher: Dispatcher, scoring: Dispatcher, topk: Dispatcher) -> Callable[..., Tensor]:
    launch = launcher(dispatcher, scoring, topk)
    operator = register("qsa_select", SCHEMA, launch)

    def qsa_select(
        q: Tensor,
        block_keys: Tensor,
        cu_seqlens: Tensor,
        seq_lens: Tensor,
        *,
        norm_weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        budget: int = BUDGET,
        ratio: int = RATIO,
        eps: float = EPS,
        max_seq_len: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """For the packed raw q [T, heads, D], the positions that each token attends to: [T, budget + ratio - 1].

        A row has the tokens of its best budget / ratio finished blocks in ascending order, then those of its unfinished
        block, then -1. Ties go to the lower block. Call `qsa_compress` first, with the same lengths.
        """
        require_tensors(q=q, block_keys=block_keys, cu_seqlens=cu_seqlens, seq_lens=seq_lens)
        require_tensors(norm_weight=norm_weight, cos=cos, sin=sin)
        require_optional_tensors(out=out)
        inputs = q, block_keys, cu_seqlens, seq_lens, norm_weight, cos, sin
        if not torch.compiler.is_compiling():
            return launch(*inputs, budget, ratio, eps, max_seq_len, out)
        out = output_for(q, budget, ratio, out)
        operator(*(tensor.detach() for tensor in inputs), budget, ratio, eps, max_seq_len, out)
        return out

    return qsa_select
