"""One call of a sparse layer: the indexer picks each token's keys, and the token attends to those alone."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..cache.checks import FP8_CACHES, check_indexer_cache, check_scaled_cache, holds_scales
from ..cache.layout import INDEX_BYTES, INDEX_WIDTH, LATENT, SCALED_WIDTH, WIDTH
from ..layer_prepare.signature import Schedule
from ..layer_prepare.tensors import Absorbed
from ..tensors import require_no_self_overlap, require_tensor
from .indexer import IndexWeights
from .kernels import Kernels
from .schedule import CHUNK_BYTES, Options, Shape
from .step import Batch, Step
from .weights import Weights

if TYPE_CHECKING:  # a package with only the dense layer lacks it
    from ..layer_index.tensors import Outputs

LIST_STEP = 128  # a list is cut to whole tiles of sparse_mla


class SparseKernels(NamedTuple):
    append_indexer_k: Callable[..., None]
    paged_indexer_logits: Callable[..., Tensor]
    topk_indices: Callable[..., Tensor]
    sparse_mla: Callable[..., tuple[Tensor, Tensor]]
    layer_index: Callable[..., "Outputs"]


class Selector(NamedTuple):
    """What a sparse call has besides a dense one's arguments."""

    topk: int
    interleaved: bool
    weights: IndexWeights | None  # None where the layer shares another's selection
    index_cache: Tensor | None
    selection: Tensor | None


def check_sparse_cache(kv_cache: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    if holds_scales(kv_cache):
        check_scaled_cache("kv_cache", kv_cache, device, ("pages", "page_size"))
    elif kv_cache.dtype in FP8_CACHES:
        raise ValueError(
            f"kv_cache is e4m3 ({kv_cache.dtype}), but its shape is {list(kv_cache.shape)}. "
            f"Give a sparse layer rows of {SCALED_WIDTH} bytes, or a 16-bit cache."
        )
    else:
        require_tensor("kv_cache", kv_cache, [dtype], device, ("pages", "page_size", WIDTH))


class SparseStep(Step):
    check_cache = staticmethod(check_sparse_cache)

    def __init__(
        self, kernels: Kernels, sparse: SparseKernels, shape: Shape, weights: Weights, batch: Batch, selector: Selector
    ) -> None:
        super().__init__(kernels, shape, weights, batch)
        self.sparse, self.selector = sparse, selector
        self.check_selector()

    def check_selector(self) -> None:
        topk, _, weights, index_cache, selection = self.selector
        hidden, (pages, page_size, _) = self.batch.hidden, self.batch.kv_cache.shape
        tokens, device = len(hidden), hidden.device
        if selection is not None:
            require_tensor("selection", selection, [torch.int32], device, (tokens, topk))
        if weights is None:
            if selection is None:
                raise ValueError(
                    "this layer has no indexer, so it needs selection. "
                    f"Pass the int32 [{tokens}, {topk}] tensor that the last layer with an indexer has filled."
                )
            if index_cache is not None:
                raise ValueError("this layer has no indexer, so it has no use for index_cache. Leave it out.")
            return
        require_tensor("index_norm", weights.index_norm, [torch.float32], device, (2, INDEX_WIDTH))
        if selection is not None:
            require_no_self_overlap("selection", selection)
        if index_cache is None:
            raise ValueError(
                "this layer has an indexer, so it needs index_cache for its keys. "
                f"Pass a uint8 [{pages}, {page_size}, {INDEX_BYTES}] tensor, and keep its pages with those of kv_cache."
            )
        found = check_indexer_cache(index_cache, device, "index_cache")
        require_no_self_overlap("index_cache", index_cache)
        if (len(index_cache), found) != (pages, page_size):
            raise ValueError(
                f"index_cache has {len(index_cache)} pages of {found} keys, but kv_cache has {pages} of "
                f"{page_size}. They share block_table, so give both the same pages."
            )

    def run(self, options: Options, out: Tensor | None = None) -> Tensor:
        options, hidden = options.checked(), self.batch.hidden
        topk, _, indexer, index_cache, selection = self.selector
        if options.form == "expanded":
            raise ValueError("form is 'expanded', but a sparse layer always attends absorbed. Leave form out.")
        if options.batch_invariant:
            raise ValueError("batch_invariant is for a dense layer, and this one is sparse. Leave it out.")
        if selection is None:
            selection = hidden.new_empty((len(hidden), topk), dtype=torch.int32)
        if not (kv_len := self.length_bound(options)):
            if indexer:
                selection.fill_(-1)
            return self.zeros(out)
        schedule = Schedule(kv_len, min(options.max_seqlen_q, len(hidden)))
        if indexer is None or index_cache is None:  # a layer has both or neither
            _, q, plan = self.prepare(schedule)
        else:
            q_a, q, plan = self.prepare(schedule)
            groups = self.index(indexer, q_a, plan, schedule)
            self.sparse.append_indexer_k(groups.keys, index_cache, groups.slots, ue8m0=self.shape.ue8m0)
            self.select(groups, index_cache, selection, kv_len, options.chunk_size)
            selection = selection[:, : -(-kv_len // LIST_STEP) * LIST_STEP]  # the rest is padding, which takes time
        q = self.kernels.layer_rows(q, None, plan.turns, self.shape.interleaved)
        heads = self.attend_to(selection, q, options.chunk_size)
        return self.output(heads, out)

    def index(self, indexer: IndexWeights, q_a: Tensor, plan: Absorbed, schedule: Schedule) -> "Outputs":
        batch = self.batch
        q = self.project(q_a, indexer.index_q, indexer.index_q_scale)
        kw = self.project(batch.hidden, indexer.index_kw, None)
        inputs = q, kw, indexer.index_norm, plan.turns, plan.places, plan.lengths, batch.cu_seqlens, batch.block_table
        sizes = schedule.q_len, schedule.kv_len, batch.kv_cache.shape[1]
        return self.sparse.layer_index(inputs, *sizes, self.selector.interleaved, self.shape.ue8m0)

    def select(
        self, groups: "Outputs", index_cache: Tensor, selection: Tensor, kv_len: int, chunk_size: int | None
    ) -> None:
        """Scores some groups of rows at a time, so that the logits stay within CHUNK_BYTES."""
        sparse, topk, (count, span) = self.sparse, self.selector.topk, groups.ends.shape
        picks = selection if span == 1 else selection.new_empty((count * span, topk))
        step = max((chunk_size or CHUNK_BYTES // (4 * kv_len)) // span, 1)
        logits = selection.new_empty((min(step, count) * span, kv_len), dtype=torch.float32)
        for first in range(0, count, step):
            part, rows = slice(first, first + step), picks[first * span : (first + step) * span]
            scores = sparse.paged_indexer_logits(
                groups.codes[part], index_cache, groups.weights[part], groups.group_table[part],
                groups.group_lengths[part], max_seq_len=kv_len, out=logits[: len(rows)],
            )  # fmt: skip
            sparse.topk_indices(
                scores, groups.ends[part].flatten(), topk, block_table=groups.group_table,
                page_size=self.batch.kv_cache.shape[1], seq_ids=groups.seq_ids[part].flatten(), out=rows,
            )  # fmt: skip
        if span > 1:
            torch.index_select(picks, 0, groups.rows, out=selection)

    def attend_to(self, selection: Tensor, q: Tensor, chunk_size: int | None) -> Tensor:
        """Some tokens at a time, so that their heads in the latent space stay within CHUNK_BYTES."""
        kernels, shape, (w_uk, w_uv) = self.kernels, self.shape, self.absorbers
        heads = q.new_empty((len(q), shape.heads, shape.value))
        step = chunk_size or max(CHUNK_BYTES // (4 * shape.heads * LATENT), 1)
        for part in (slice(first, first + step) for first in range(0, len(q), step)):
            query = kernels.mla_gen_pre(q[part, :, : shape.nope], w_uk), q[part, :, shape.nope :]
            attended, _ = self.sparse.sparse_mla(
                query, self.batch.kv_cache, selection[part], softmax_scale=shape.softmax_scale
            )
            kernels.mla_gen_post(attended, w_uv, out=heads[part])
            del query, attended  # before the next part takes as much again
        return heads
