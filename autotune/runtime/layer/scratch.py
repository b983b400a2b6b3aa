"""How much memory an engine must leave for the layer's calls. It traces the largest ones, and launches nothing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats import INDEX, MLA, MLA_SCALED
from ..ops.decode_groups import absorbed_bytes
from ..scalars import checked_size, require_between
from ..symbols import cdiv
from ..tensors import DTYPE_NAMES
from ..views import padded
from .config import Sparse
from .kernels import Kernels
from .schedule import FEW_TOKENS, KEYS_PER_UNLISTED, PADDING_BYTES, Options, Shape
from .weights import Weights

# A sparse call may take one part in this many more, as a program keeps the layout that suited its first call.
SPARSE_SLACK = 5


class Limits(NamedTuple):
    tokens: int
    batch: int
    max_seq_len: int
    page_size: int
    decode_seqlen_q: int

    def checked(self) -> "Limits":
        limits = Limits(*map(checked_size, self._fields, self))
        for name, size in limits._asdict().items():
            require_between(name, size, 1, None)
        return limits


def largest_scratch(
    kernels: Kernels, shape: Shape, role: Sparse | None, weights: Sequence[Tensor | None], limits: Limits,
    kv_dtype: torch.dtype | None, chunk_size: int | None,
) -> int:  # fmt: skip
    own, has_indexer = Weights._make(weights[: len(Weights._fields)]), len(weights) > len(Weights._fields)
    new, kv_dtype = own.wide_kv_b.new_empty, kv_dtype or own.wide_kv_b.dtype
    hidden, page = new(limits.tokens, len(own.o)), (1, limits.page_size)
    kv_cache = new(*page, MLA_SCALED.row if role and kv_dtype.itemsize == 1 else MLA.width, dtype=kv_dtype)
    index_cache = new(*page, INDEX.row, dtype=torch.uint8) if has_indexer else None
    selection = new(limits.tokens, role.topk, dtype=torch.int32) if role else None

    def scratch(batch: int, options: Options) -> int:
        indices = (batch, cdiv(limits.max_seq_len, limits.page_size)), batch + 1, batch
        tables = (new(size, dtype=torch.int32) for size in indices)
        tensors = hidden, kv_cache, *tables, None, index_cache, selection, None, None
        return kernels.scratch_bytes(shape, role, weights, tensors, options._replace(chunk_size=chunk_size))

    chunk = Options(1, chunk_size=chunk_size).checked().chunk_size or shape.chunk_size
    largest = max(scratch(*call) for call in _largest_calls(shape, role, limits, chunk))
    largest += _prefill_parts(kernels, shape, DTYPE_NAMES[hidden.dtype], limits)
    return int(padded(largest + largest // SPARSE_SLACK * bool(role)))


def _prefill_parts(kernels: Kernels, shape: Shape, dtype: str, limits: Limits) -> int:
    """Prefill splits only where keys outnumber tokens. So a smaller call may need parts where the largest do not."""
    form = dict(head_dim=shape.nope + MLA.rope, v_head_dim=shape.value, dtype=dtype, kv_dtype=dtype)
    sizes = dict(heads=shape.heads, batch=limits.batch, q_len=1, kv_len=limits.max_seq_len)
    return kernels.dispatchers["mla_prefill"].scratch_bytes({**form, **sizes})


def _largest_calls(shape: Shape, role: Sparse | None, limits: Limits, chunk: int) -> Iterator[tuple[int, Options]]:
    """Each as its batch and its bounds."""
    tokens, batch, length = limits[:3]
    if role:
        yield from ((sequences, Options(tokens, length)) for sequences in {1, batch})
        room = min(chunk, KEYS_PER_UNLISTED * tokens)
        short = Options(
            tokens, length, decode_seqlen_q=min(limits.decode_seqlen_q, FEW_TOKENS), max_prefill_len=role.topk
        )
        yield batch, short._replace(max_prefill_total=room)
        return
    total = 2 * max(chunk, tokens) + 1  # so a whole chunk follows another. More take no more memory.
    yield batch, Options(tokens, length, total, decode_seqlen_q=limits.decode_seqlen_q)
    yield batch, Options(tokens, length, decode_seqlen_q=limits.decode_seqlen_q, max_prefill_total=total)
    padding = min(PADDING_BYTES // absorbed_bytes(shape.heads), max(tokens, batch * FEW_TOKENS))
    yield batch, Options(min(cdiv(tokens + padding, batch), length), length, form="absorbed")
    yield batch, Options(min(limits.decode_seqlen_q, length), length, form="absorbed")  # however much it pads
