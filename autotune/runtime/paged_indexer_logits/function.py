"""The public paged_indexer_logits."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..arguments import checked_size, require_optional_tensors, require_tensors
from ..cache.checks import check_indexer_cache, require_pages_inside
from ..cache.layout import INDEX_BYTES
from ..cache.scaled import indexer_parts
from ..dispatch import Dispatcher, Memo
from ..indexer.scores import check_columns, check_output, check_queries, logits_of
from ..library import register
from ..plans import Run
from ..tensors import layouts, only_if_apart, require_tensor, rows_are_aligned, strides
from .signature import LENGTHS, SIGNATURE, Call

__all__ = ["SIGNATURE", "define", "launcher"]

SCHEMA = "(Tensor q, Tensor k_cache, Tensor weights, Tensor table, Tensor seq_lens, SymInt? bound, Tensor(a!) out)"


def sequences(k_cache: Tensor, block_table: Tensor, lengths: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The codes and the scales of each one's keys."""
    codes, scales = indexer_parts(k_cache)
    for entries, length in zip(block_table, lengths.tolist(), strict=True):
        pages = entries[: -(-length // codes.shape[1])]
        require_pages_inside("k_cache", pages, len(codes))
        yield codes[pages].flatten(0, 1)[:length], scales[pages].view(torch.float32).flatten()[:length]


def reference(
    kv_len: int, q: Tensor, k_cache: Tensor, weights: Tensor, block_table: Tensor, seq_lens: Tensor, out: Tensor
) -> None:
    """It leaves NaN outside a row's range, so that code which reads there fails on the CPU too."""
    LENGTHS.require_at_most(seq_lens, kv_len)
    rows, weights = out.detach().fill_(torch.nan).unflatten(0, q.shape[:2]), weights.reshape(q.shape[:3])
    for b, (keys, scales) in enumerate(sequences(k_cache, block_table, seq_lens.clamp(min=0))):
        logits = logits_of(q[b], weights[b], keys, scales)
        later = torch.ones_like(logits, dtype=torch.bool).triu_(len(keys) - q.shape[1] + 1)
        rows[b, :, : len(keys)] = logits.masked_fill_(later, torch.nan)


def without_room(q: Tensor, k_cache: Tensor, weights: Tensor, table: Tensor, seq_lens: Tensor, out: Tensor) -> None:
    """For a call too empty for a kernel."""
    if q.numel() and not q.is_cuda:
        LENGTHS.require_at_most(seq_lens, 0)
    out.detach().fill_(torch.nan)


def check_inputs(q: Tensor, k_cache: Tensor, weights: Tensor, block_table: Tensor, seq_lens: Tensor) -> int:
    """Gives the page size."""
    check_queries(q, ("batch", "q_len"))
    batch, q_len, heads, _ = q.shape
    page_size = check_indexer_cache(k_cache, q.device)
    shape = (batch * q_len, heads) if weights.dim() == 2 else (batch, q_len, heads)
    require_tensor("weights", weights, [torch.float32], q.device, shape)
    require_tensor("block_table", block_table, [torch.int32], q.device, (batch, "max_pages"))
    require_tensor("seq_lens", seq_lens, [torch.int32], q.device, (batch,))
    return page_size


def addressed(k_cache: Tensor, block_table: Tensor) -> int:
    return block_table.shape[-1] * (math.prod(k_cache.shape[1:]) // INDEX_BYTES)


def output_for(q: Tensor, columns: int, out: Tensor | None) -> Tensor:
    return q.new_empty((math.prod(q.shape[:2]), columns), dtype=torch.float32) if out is None else out


def launcher(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    """The eager call. Everything that `key` determines is checked and bound once."""
    memo = Memo()

    def bind(inputs: tuple[Tensor, ...], bound: int | None, given: Tensor | None) -> Run:
        page_size = check_inputs(*inputs)
        q, k_cache, weights, table, _ = inputs
        columns = addressed(k_cache, table) if bound is None else bound
        check_columns("block_table" if bound is None else "max_seq_len", columns)
        check_output(out := output_for(q, columns, given), q, columns)
        if not (out.numel() and k_cache.numel() and table.numel()):
            return without_room
        kv_len = min(columns, addressed(k_cache, table))
        run: Run = functools.partial(reference, kv_len)
        if q.is_cuda:
            call = Call._make((
                q.shape[2], q.shape[1], len(q), kv_len, page_size,
                rows_are_aligned(q) and rows_are_aligned(k_cache.flatten(1)), *strides(q)[:3],
                *strides(weights.view(q.shape[:3]))[:2], strides(k_cache)[0], strides(table)[0], strides(out)[0],
            ))  # fmt: skip
            run = dispatcher.bind(call, q.get_device())
        return only_if_apart(run, dict(zip(SIGNATURE.tensors, (*inputs, given), strict=True)), ["out"])

    def launch(
        q: Tensor, k_cache: Tensor, weights: Tensor, block_table: Tensor, seq_lens: Tensor,
        max_seq_len: int | None = None, out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        inputs = q, k_cache, weights, block_table, seq_lens
        bound = None if max_seq_len is None else checked_size("max_seq_len", max_seq_len)
        key = layouts(*inputs, out), bound
        run = memo.runs.get(key) or memo.remember(key, bind(inputs, bound, out))
        run(*inputs, out := output_for(q, addressed(k_cache, block_table) if bound is None else bound, out))
        return out

    return launch


def define(dispatcher: Dispatcher) -> Callable[..., Tensor]:
    launch = launcher(dispatcher)
    operator = register("paged_indexer_logits", SCHEMA, launch)

    def paged_indexer_logits(
        q: Tensor,
        k_cache: Tensor,
        weights: Tensor,
        block_table: Tensor,
        seq_lens: Tensor,
        *,
        max_seq_len: int | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """`indexer_logits` of q [B, S, heads, 128] on the cache that `append_indexer_k` fills: [B * S, max_seq_len].

        `seq_lens` counts the S new tokens too. Row b * S + s holds junk from column seq_lens[b] - S + s + 1 on.
        """
        require_tensors(q=q, k_cache=k_cache, weights=weights, block_table=block_table, seq_lens=seq_lens)
        require_optional_tensors(out=out)
        if not torch.compiler.is_compiling():
            return launch(q, k_cache, weights, block_table, seq_lens, max_seq_len, out)
        out = output_for(q, addressed(k_cache, block_table) if max_seq_len is None else max_seq_len, out)
        operator(q.detach(), k_cache, weights.detach(), block_table, seq_lens, max_seq_len, out)
        return out

    return paged_indexer_logits
