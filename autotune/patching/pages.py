"""The paged latent cache of one batch, for all layers.

transformers counts columns, padding included. The pages hold only each sequence's real tokens, with no gaps.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.formats import INDEX, MLA, PAGE_SIZE
from .graphs import Replayed, is_capturing

SPARE = 8  # a cache that grows takes 1/SPARE more than it needs, so that copies are rare


class Kind(NamedTuple):
    """What a cache and a model must agree on."""

    layers: int
    dtype: torch.dtype
    device: torch.device
    indexed: tuple[int, ...]  # the layers that have an indexer. A dense model has none.

    def __str__(self) -> str:
        indexers = f", with an indexer in layers {list(self.indexed)}" if self.indexed else ""
        return f"{self.layers} layers in {self.dtype} on {self.device}{indexers}"


class Buffers(NamedTuple):
    """They change only in place, so a graph can hold their addresses."""

    rows: list[Tensor]  # [B, capacity, 576] for each layer
    index_pages: dict[int, Tensor]  # [B, pages, bytes] for each layer with an indexer. Only whole pages can move.
    real: Tensor  # [B, capacity]: false for a column of padding, and true for those to come
    lengths: Tensor  # [B]: real tokens
    shifts: Tensor  # [B]: the position id of a sequence's first token. RoPE sees only distances, so any will do.
    block_table: Tensor
    one_each: Tensor  # a decode step's cu_seqlens
    attended: Tensor  # and its seq_lens
    replays: Tensor  # columns that the caller's own graph has added, and that the host has not counted


class Pages:
    """With `is_kept` false they serve one call, and so all layers can take turns in the same rows."""

    def __init__(self, kind: Kind, reserved: int = 0, *, is_kept: bool = True) -> None:
        self.kind, self.reserved, self.is_kept = kind, reserved, is_kept
        self.wants_graph = reserved > 0
        self.is_captured = False  # by the caller, whose graph may run at any time
        self.graph: tuple[object, Replayed] | None = None  # our own, after the modules that it runs
        self.columns = 0
        self.buffers = self._allocate(0, 0)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other addresses, which no graph knows."""
        self.settle()
        return self.__dict__ | {"graph": None, "is_captured": False}

    @property
    def batch(self) -> int:
        return self.buffers.real.shape[0]

    @property
    def capacity(self) -> int:
        return self.buffers.real.shape[1]

    def settle(self) -> int:
        """The number of columns. It waits for the device only if the caller has captured a step."""
        if self.is_captured and not is_capturing(self.kind.device):
            self.columns += int(self.buffers.replays)
            self.buffers.replays.zero_()
        return self.columns

    def make_room(self, batch: int, new: int) -> None:
        needed = self.settle() + new
        if self.columns and batch != self.batch:
            raise ValueError(f"the cache holds {self.batch} sequences, but the input has {batch}. Start a new cache.")
        if batch != self.batch or needed > self.capacity:
            capacity = self.reserved if needed <= self.reserved else needed + self.is_kept * (needed // SPARE)
            self._move(slice(None), batch, capacity)

    def crop(self, columns: int) -> None:
        """Keeps the first `columns`."""
        dropped, buffers = self.buffers.real[:, columns : self.settle()], self.buffers
        buffers.lengths.sub_(dropped.sum(1))
        buffers.shifts.mul_(buffers.lengths > 0)
        dropped.fill_(True)
        self.columns = min(columns, self.columns)

    def select(self, indices: Tensor) -> None:
        """Sequence b becomes a copy of sequence `indices[b]`."""
        if self.settle():
            order = torch.arange(self.batch, device=self.kind.device)[torch.as_tensor(indices).to(self.kind.device)]
            if len(order) == self.batch:
                self._copy(order, self.buffers)
            else:
                self._move(order, len(order), self.capacity)

    def _move(self, order: Tensor | slice, batch: int, capacity: int) -> None:
        if self.is_captured:
            raise ValueError(
                f"a CUDA graph holds this cache of {self.batch} x {self.capacity} tokens, so it cannot grow or change "
                "its batch. Start from a StaticCache with a large enough max_cache_len."
            )
        buffers = self._allocate(batch, capacity)
        if self.columns:
            self._copy(order, buffers)
        self.buffers, self.graph = buffers, None

    def _copy(self, order: Tensor | slice, target: Buffers) -> None:
        source, used = self.buffers, slice(self.columns)
        for new, old in zip((*target.rows, target.real), (*source.rows, source.real), strict=True):
            new[:, used] = old[order, used]
        pages = slice(-(-self.columns // PAGE_SIZE))
        for layer, new in target.index_pages.items():
            new[:, pages] = source.index_pages[layer][order, pages]
        target.lengths.copy_(source.lengths[order])
        target.shifts.copy_(source.shifts[order])

    @torch.inference_mode(False)  # or a cache that starts in that mode could not go on outside it
    def _allocate(self, batch: int, capacity: int) -> Buffers:
        (layers, dtype, device, indexed), pages = self.kind, -(-capacity // PAGE_SIZE)
        shape = batch, pages * PAGE_SIZE
        index_pages = self._for_layers(len(indexed), (batch, pages, PAGE_SIZE * INDEX.row), torch.uint8)
        lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        return Buffers(
            rows=self._for_layers(layers, (*shape, MLA.width), dtype),
            index_pages=dict(zip(indexed, index_pages, strict=True)),
            real=torch.ones(shape, dtype=torch.bool, device=device),
            lengths=lengths,
            shifts=torch.zeros_like(lengths, dtype=torch.int64),
            block_table=torch.arange(batch * pages, dtype=torch.int32, device=device).view(batch, pages),
            one_each=torch.arange(batch + 1, dtype=torch.int32, device=device),
            attended=torch.zeros_like(lengths),
            replays=lengths.new_zeros(()),
        )

    def _for_layers(self, count: int, shape: tuple[int, ...], dtype: torch.dtype) -> list[Tensor]:
        distinct = count if self.is_kept else min(count, 1)
        tensors = [torch.empty(shape, dtype=dtype, device=self.kind.device) for _ in range(distinct)]
        return tensors if self.is_kept else tensors * count
