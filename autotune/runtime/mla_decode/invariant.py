"""Batch-invariant decode. A sequence is split alike in any batch, so a large call runs in pieces to bound scratch."""

from torch import Tensor

from ..dispatch import Dispatcher
from ..plans import Run
from .signature import Call, part_of


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(0, size, step)]


def bind_invariant(dispatcher: Dispatcher, call: Call, index: int) -> Run:
    largest = dispatcher.invariant_piece(call, dispatcher.gpu(index))
    if largest == call:
        return dispatcher.bind(call, index, batch_invariant=True)
    pieces = [
        (sequences, heads, part_of(call, sequences.stop - sequences.start, heads.stop - heads.start))
        for sequences in _cuts(call.batch, largest.batch)
        for heads in _cuts(call.heads, largest.heads)
    ]
    runs = {part: dispatcher.bind(part, index, batch_invariant=True) for part in {part for *_, part in pieces}}

    def run(
        q: Tensor, q_rope: Tensor, kv_cache: Tensor, block_table: Tensor, seq_lens: Tensor, kv_scale: Tensor | None,
        out: Tensor, lse: Tensor, *scales: float,
    ) -> None:  # fmt: skip
        for sequences, heads, part in pieces:
            rows, keys = (sequences, slice(None), heads), (kv_cache, block_table[sequences], seq_lens[sequences])
            runs[part](q[rows], q_rope[rows], *keys, kv_scale, out[rows], lse[rows], *scales)

    return run
