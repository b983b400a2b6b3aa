"""The public topk_indices."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..arguments import checked_size, require_optional_tensors, require_tensors
from ..cache.layout import PAGE_SIZE
from ..dispatch import Dispatcher, Memo
from ..library import register
from ..plans import Run
from ..tensors import layouts, only_if_apart, require_no_self_overlap, require_tensor, strides
from .reference import reference
from .signature import SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

MAX_SIZE = 1 << 30  # of a row, of k and of a page: kernels add them in 32 bits
SCHEMA = (
    "(Tensor logits, Tensor ends, SymInt k, Tensor? starts, Tensor? block_table, SymInt page_size, Tensor? seq_ids, "
    "Tensor(a!) out)"
)


def check_inputs(
    logits: Tensor, ends: Tensor, starts: Tensor | None, block_table: Tensor | None, seq_ids: Tensor | None
) -> None:
    require_tensor("logits", logits, [torch.float32], logits.device, ("tokens", "columns"))
    for name, vector in (("ends", ends), ("starts", starts), ("seq_ids", seq_ids)):
        if vector is not None:
            require_tensor(name, vector, [torch.int32], logits.device, (len(logits),))
    if block_table is not None:
        require_tensor("block_table", block_table, [torch.int32], logits.device, ("batch", "max_pages"))
        if seq_ids is None and len(block_table) < len(logits):
            raise ValueError(
                f"block_table has {len(block_table)} rows, but logits has {len(logits)}. "
                "Pass seq_ids, to say which row of the table each token uses."
            )
    elif seq_ids is not None:
        raise ValueError("seq_ids picks rows of block_table, but there is none. Pass block_table too.")


def check_sizes(columns: int, k: int, page_size: int) -> None:
    for name, size, least in (("a row of logits", columns, 0), ("k", k, 0), ("page_size", page_size, 1)):
        if not least <= size <= MAX_SIZE:
            raise ValueError(f"the size of {name} must be from {least} to {MAX_SIZE}, but it is {size}")


def output_for(logits: Tensor, k: int, out: Tensor | None) -> Tensor:
    return logits.new_empty((*logits.shape[:1], k), dtype=torch.int32) if out is None else out


def _pad(*tensors: Tensor) -> None:
    tensors[-1].fill_(-1)


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(
        logits: Tensor, ends: Tensor, starts: Tensor | None, table: Tensor | None, seq_ids: Tensor | None,
        given: Tensor | None, k: int, page_size: int,
    ) -> Run:  # fmt: skip
        check_inputs(logits, ends, starts, table, seq_ids)
        tokens, columns = logits.shape
        check_sizes(columns, k, page_size)
        out = output_for(logits, k, given)
        require_tensor("out", out, [torch.int32], logits.device, (tokens, k))
        require_no_self_overlap("out", out)
        if not (out.numel() and columns and (table is None or table.numel())):
            return _pad
        run: Run = functools.partial(reference, page_size)
        if logits.is_cuda:
            table_rows, reach = (0, columns) if table is None else (len(table), table.shape[1] * page_size)
            call = Call(
                tokens, columns, k, starts is not None, table is not None, seq_ids is not None, page_size, table_rows,
                min(reach, columns), strides(logits)[0], 0 if table is None else strides(table)[0], strides(out)[0],
            )  # fmt: skip
            run = dispatcher.bind(call, logits.get_device())
        tensors = dict(zip(SIGNATURE.tensors, (logits, ends, starts, table, seq_ids, given), strict=True))
        return only_if_apart(run, tensors, ["out"])

    def launch(
        logits: Tensor, ends: Tensor, k: int, starts: Tensor | None = None, block_table: Tensor | None = None,
        page_size: int = PAGE_SIZE, seq_ids: Tensor | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        sizes = checked_size("k", k), checked_size("page_size", page_size)
        inputs = logits, ends, starts, block_table, seq_ids
        key = layouts(*inputs, out), sizes
        run = memo.runs.get(key) or memo.remember(key, bind(*inputs, out, *sizes))
        out = output_for(logits, sizes[0], out)
        run(*inputs, out)
        return out

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = launcher(dispatcher)
    operator = register("topk_indices", SCHEMA, launch)

    def topk_indices(
        logits: Tensor,
        ends: Tensor,
        k: int,
        *,
        starts: Tensor | None = None,
        block_table: Tensor | None = None,
        page_size: int = PAGE_SIZE,
        seq_ids: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Gives [T, k]: the columns of the k largest of logits[t, starts[t]:ends[t]] in ascending order, then -1.

        Ties go to the lower column, and NaN ranks lowest. With `block_table` they are cache slots instead, of position
        column - start in the table's row `seq_ids[t]`, by default t.
        """
        require_tensors(logits=logits, ends=ends)
        require_optional_tensors(starts=starts, block_table=block_table, seq_ids=seq_ids, out=out)
        if not torch.compiler.is_compiling():
            return launch(logits, ends, k, starts, block_table, page_size, seq_ids, out)
        out = output_for(logits, k, out)
        operator(logits.detach(), ends, k, starts, block_table, page_size, seq_ids, out)
        return out

    return topk_indices
