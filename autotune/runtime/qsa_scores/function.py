"""The public qsa_scores, and the part of it that qsa_select runs on each chunk of rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..arguments import DTYPE_NAMES, require_optional_tensors, require_tensors
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..qsa.inputs import Inputs, checked_bound, checked_count, checked_eps
from ..qsa.reference import score
from ..qsa.sizes import EPS, MAX_SIZE, RATIO
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, rows_are_aligned, strides
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "bind_rows", "columns_for", "define", "launcher"]

Outputs = tuple[Tensor, Tensor, Tensor]
Given = tuple[Tensor | None, Tensor | None, Tensor | None]

SCHEMA = (
    "(Tensor q, Tensor block_keys, Tensor cu_seqlens, Tensor seq_lens, Tensor norm_weight, Tensor cos, Tensor sin, "
    "SymInt ratio, float eps, SymInt? max_seq_len, Tensor(a!) out, Tensor(b!) ends, Tensor(c!) lengths)"
)


def columns_for(block_keys: Tensor, ratio: int, bound: int) -> int:
    return min(block_keys.shape[1], bound // max(ratio, 1)) if block_keys.dim() == 3 else 0


def outputs_for(q: Tensor, columns: int, given: Given) -> Outputs:
    (out, ends, lengths), tokens = given, q.shape[:1]
    return (
        q.new_empty((*tokens, columns), dtype=torch.float32) if out is None else out,
        q.new_empty(tokens, dtype=torch.int32) if ends is None else ends,
        q.new_empty(tokens, dtype=torch.int32) if lengths is None else lengths,
    )


def bind_rows(dispatcher: Dispatcher, inputs: Inputs, rows: range, ratio: int, bound: int, out_stride: int) -> Run:
    """For checked inputs, and outputs that hold only `rows`."""
    q, keys = inputs.x, inputs.block_keys

    def reference(*arguments: Any) -> None:
        *given, out, ends, lengths, eps = arguments
        score(Inputs(*given), rows.start, ratio, bound, eps, out, ends, lengths)

    def see_nothing(*arguments: Any) -> None:
        *_, ends, lengths, _ = arguments
        ends.zero_()
        lengths.zero_()

    if not (rows and len(keys)):
        return see_nothing
    if not q.is_cuda:
        return reference
    longest, vectors = inputs.longest(ratio), (q, keys, inputs.norm_weight, inputs.cos, inputs.sin)
    call = Call._make((
        -(-len(q) // len(keys)), len(keys), min(bound, longest), *q.shape[1:], DTYPE_NAMES[q.dtype], ratio, longest,
        len(q), rows.start, len(rows), all(map(rows_are_aligned, vectors)) and inputs.cos.shape[-1] % 8 == 0,
        *strides(q)[:2], *strides(keys)[:2], out_stride, *inputs.rotary_fields(),
    ))  # fmt: skip
    return dispatcher.bind(call, q.get_device())


def launcher(dispatcher: Dispatcher) -> Callable[..., Outputs]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(inputs: Inputs, given: Given, ratio: int, bound: int) -> Run:
        inputs.check("q", "tokens", "heads")
        q, columns = inputs.x, columns_for(inputs.block_keys, ratio, bound)
        out, ends, lengths = outputs_for(q, columns, given)
        require_tensor("out", out, [torch.float32], q.device, (len(q), columns))
        require_no_self_overlap("out", out)
        require_tensor("ends", ends, [torch.int32], q.device, (len(q),))
        require_tensor("lengths", lengths, [torch.int32], q.device, (len(q),))
        run = bind_rows(dispatcher, inputs, range(len(q)), ratio, bound, strides(out)[0])
        tensors = dict(zip(SIGNATURE.tensors, (*inputs, *given), strict=True))
        return only_if_apart(run, tensors, ["out", "ends", "lengths"])

    def launch(
        q: Tensor, block_keys: Tensor, cu_seqlens: Tensor, seq_lens: Tensor, norm_weight: Tensor, cos: Tensor,
        sin: Tensor, ratio: int = RATIO, eps: float = EPS, max_seq_len: int | None = None,
        out: Tensor | None = None, ends: Tensor | None = None, lengths: Tensor | None = None,
    ) -> Outputs:  # fmt: skip
        inputs, given = Inputs(q, block_keys, cu_seqlens, seq_lens, norm_weight, cos, sin), (out, ends, lengths)
        sizes = checked_count("ratio", ratio), checked_bound(max_seq_len)
        key = layouts(*inputs, *given), sizes
        run = memo.runs.get(key) or memo.remember(key, bind(inputs, given, *sizes))
        outputs = outputs_for(q, columns_for(block_keys, *sizes), given)
        run(*inputs, *outputs, checked_eps(eps))
        return outputs

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., Outputs]:
    launch = launcher(dispatcher)
    operator = register("qsa_scores", SCHEMA, launch)

    def qsa_scores(
        q: Tensor,
        block_keys: Tensor,
        cu_seqlens: Tensor,
        seq_lens: Tensor,
        *,
        norm_weight: Tensor,
        cos: Tensor,
        sin: Tensor,
        ratio: int = RATIO,
        eps: float = EPS,
        max_seq_len: int | None = None,
        out: Tensor | None = None,
        ends: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> Outputs:
        """The first step of `qsa_select`. Gives float32 scores [T, min(blocks, max_seq_len // ratio)], ends, lengths.

        Token t sees lengths[t] tokens, and so ends[t] finished blocks. Its later scores are junk.
        """
        require_tensors(q=q, block_keys=block_keys, cu_seqlens=cu_seqlens, seq_lens=seq_lens)
        require_tensors(norm_weight=norm_weight, cos=cos, sin=sin)
        require_optional_tensors(out=out, ends=ends, lengths=lengths)
        inputs, given = (q, block_keys, cu_seqlens, seq_lens, norm_weight, cos, sin), (out, ends, lengths)
        if not torch.compiler.is_compiling():
            return launch(*inputs, ratio, eps, max_seq_len, *given)
        bound = MAX_SIZE if max_seq_len is None else max_seq_len
        outputs = outputs_for(q, columns_for(block_keys, ratio, bound), given)
        operator(*(tensor.detach() for tensor in inputs), ratio, eps, max_seq_len, *outputs)
        return outputs

    return qsa_scores
