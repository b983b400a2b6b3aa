"""A sparse layer: the indexer picks each token's keys, and the token attends to those alone. No torch here."""

from typing import Any

from ..declare import Described, In, IndexCache, Out
from ..formats import INDEX, MLA, MLA_SCALED
from ..symbols import cuts, least, most
from ..views import View
from .chain import Chain, stage
from .config import Sparse
from .expanded import passes
from .lists import filled_part, move_lists
from .mixed import absorbed, even_rows
from .schedule import CHUNK_BYTES, Options, sparse_schedule
from .sparse_decode import FusedDecode
from .step import declare, o, prepare, q_b, qkv_a, rope_in_place

_SELECTION = "int32", "tokens _topk", "selection_stride"
CALL = declare(MLA_SCALED, index_cache=IndexCache(is_written=True), selection=Out(*_SELECTION))
SHARED_CALL = declare(MLA_SCALED, selection=In(*_SELECTION))  # of a layer that takes another's selection


def check_extras(given: dict[str, Any], has_indexer: bool, options: Options) -> None:
    if given["kv_scale"] is not None:
        raise ValueError("kv_scale is for a dense layer: a sparse one's e4m3 cache holds its scales. Leave it out.")
    if options.form == "expanded":
        raise ValueError("form is 'expanded', but a sparse layer expands only what is short. Leave form out.")
    if has_indexer and given["index_cache"] is None:
        raise ValueError(
            "this layer has an indexer, so it needs index_cache for its keys. Pass a uint8 "
            f"{[*given['kv_cache'].shape[:2], INDEX.row]} tensor, and keep its pages with those of kv_cache."
        )
    if not has_indexer and given["selection"] is None:
        raise ValueError(
            "this layer has no indexer, or reuses a selection, so it needs selection. Pass the int32 "
            f"{[*given['hidden'].shape[:1], given['_topk']]} tensor that the last layer with an indexer has filled."
        )
    if not has_indexer and given["index_cache"] is not None:
        raise ValueError(
            "this layer has no indexer, or reuses a selection, so it has no use for index_cache. Leave it out."
        )


def check_pages(given: Described) -> None:
    if (given._pages, given._page_size) != (given.pages, given.page_size):
        raise ValueError(
            f"index_cache has {given._pages} pages of {given._page_size} keys, but kv_cache has {given.pages} of "
            f"{given.page_size}. They share block_table, so give both the same pages."
        )


class SparseStep(FusedDecode):
    groups: Described  # of layer_index

    def run(self, role: Sparse) -> None:
        options, indexer = self.options, (index, select) if self.has_indexer else ()
        picks_all = indexer or options.max_prefill_len is not None  # a selection that is passed may hold anything
        if not (picks_all and self.w_uk.rows_are_aligned):  # as a mixed call's own kernels need them
            options = options._replace(form="absorbed")
        self.schedule = sparse_schedule(self.shape, options, self.tokens, self.batch, self.kv_len, role.topk)
        self.selection, self.role = self.given.selection, role
        if self.is_fused:
            self.run_fused()
            return
        attention = (passes, decodes) if self.schedule.is_mixed else (attend,)
        Chain(qkv_a, prepare, q_b, *indexer, rope_in_place, *attention, o).run(self)


@stage()
def index(step: SparseStep) -> None:
    given, plan, q = step.given, step.plan, step.project(step.q_a, "index_q")
    step.groups = groups = step.call(
        "layer_index", q=q.unflatten(1, (q.shape[1] // INDEX.width, INDEX.width)),
        kw=step.project(given.hidden, "index_kw"), norm=step.weights["index_norm"],
        turns=plan.turns, places=plan.places, lengths=plan.lengths, q_len=plan.q_len, kv_len=step.kv_len,
        cu_seqlens=given.cu_seqlens, block_table=given.block_table, page_size=given.page_size,
        interleaved=step.role.interleaved, hadamard=step.role.hadamard, ue8m0=step.shape.ue8m0,
    )  # fmt: skip
    step.call("append_indexer_k", k=groups.keys, k_cache=given.index_cache, slots=groups.slots, ue8m0=step.shape.ue8m0)


@stage()
def select(step: SparseStep) -> None:
    """Scores some groups of rows at a time, so that the logits stay within CHUNK_BYTES."""
    groups, given, span, topk = step.groups, step.given, step.groups.span, step.given._topk
    picks = step.selection if span == 1 else step.program.temporary("int32", (groups.groups * span, topk))
    at_once = most((step.options.chunk_size or CHUNK_BYTES // (4 * step.kv_len)) // span, 1)
    logits = step.program.temporary("fp32", (least(at_once, groups.groups) * span, step.kv_len))
    for part in cuts(groups.groups, at_once):
        rows = picks[part.start * span : part.stop * span]
        scores = step.call(
            "paged_indexer_logits", q=groups.codes[part], k_cache=given.index_cache, weights=groups.weights[part],
            block_table=groups.group_table[part], seq_lens=groups.group_lengths[part], max_seq_len=step.kv_len,
            out=logits[: rows.shape[0]],
        )  # fmt: skip
        step.call(
            "topk_indices", logits=scores.out, ends=groups.ends[part].merged(0, 2), k=topk,
            block_table=groups.group_table, page_size=given.page_size, seq_ids=groups.seq_ids[part].merged(0, 2),
            out=rows,
        )  # fmt: skip
    if span > 1:
        move_lists(step, step.selection, picks, groups.rows)
    step.selection = filled_part(step, step.selection)


@stage()
def attend(step: SparseStep) -> None:
    """Some tokens at a time, so that their heads in the latent space stay within CHUNK_BYTES."""
    shape = step.shape
    step.heads = step.program.temporary(step.q.dtype, (step.tokens, shape.heads, shape.value))
    for part in cuts(step.tokens, step.options.chunk_size or max(CHUNK_BYTES // (4 * shape.heads * MLA.latent), 1)):
        latent = step.call("mla_gen_pre", q_nope=step.q[part, :, : shape.nope], w_uk=step.w_uk).out
        attended = step.call(
            "sparse_mla", q=(latent, step.q[part, :, shape.nope :]), kv=step.given.kv_cache,
            indices=step.selection[part], softmax_scale=shape.softmax_scale,
        )  # fmt: skip
        step.call("mla_gen_post", attn=attended.out, w_uv=step.w_uv, out=step.heads[part])


@stage()
def decodes(step: SparseStep) -> None:
    """Those of a mixed call. The row of a prefill, or of no token, attends too, and is then dropped."""
    if not step.schedule.decode_len:
        return
    lists = step.program.temporary("int32", (*step.plan.sources.shape, step.selection.shape[1]))
    move_lists(step, lists, step.selection, step.plan.sources)

    def listed(query: View) -> View:
        cached = dict(kv=step.given.kv_cache, indices=lists, softmax_scale=step.shape.softmax_scale)
        attended: View = step.call("sparse_mla", q=query.merged(0, 2), **cached).out
        return attended

    absorbed(step, even_rows(step), step.plan.decode_lengths, listed)
