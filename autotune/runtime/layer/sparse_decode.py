"""A sparse layer's decode step on the fused kernels. Nothing here needs torch.

As in a dense layer, each sequence has q_len rows from the queries to attention, of which its tokens are the last.
"""

import functools
from typing import Any

from ..formats import INDEX, MLA
from ..ops.decode_groups import absorbed_bytes
from ..ops.layer_q_norm import MOST_RANK
from ..symbols import most
from ..views import View
from . import SPARSE_FUSED
from .chain import Chain, stage
from .config import Sparse
from .lists import filled_part, move_lists
from .schedule import CHUNK_BYTES, FEW_TOKENS
from .step import Step, norm, o, post, q_b, qkv_a

JOINT = "index_q_b"  # wq_b on top of q_b_proj, where they lie so in memory
PADDED_ONE_IN = 8  # rows, at most. A row with no token takes attention nearly as long as any other.


class FusedDecode(Step):
    role: Sparse
    selection: View  # what attention takes
    parts: View  # of the product with wk and weights_proj
    index_q: View

    @property
    def has_indexer(self) -> bool:
        return "index_q" in self.weights

    @property
    def is_fused(self) -> bool:
        """For few tokens a sequence, and nearly as many in each. The step must fit into memory without chunks."""
        if not (0 < self.q_rank <= MOST_RANK and all(map(self.has_fallback, SPARSE_FUSED)) and self.may_fuse):
            return False
        q_len, rows = self.schedule.q_len, self.batch * self.schedule.q_len
        row_bytes = most(4 * self.kv_len * self.has_indexer, absorbed_bytes(self.shape.heads))
        fits = rows <= (self.options.chunk_size or CHUNK_BYTES // row_bytes)
        is_even = rows - self.tokens <= most(rows // PADDED_ONE_IN, FEW_TOKENS)
        return bool((q_len <= FEW_TOKENS) & fits & is_even)

    @functools.cached_property
    def query_products(self) -> list[str]:
        """The joint one, unless either of its parts is better tuned."""

        def standing(name: str) -> int:
            (n, k), is_e4m3 = self.weights[name].shape, self.weights[name].dtype == "fp8"
            product = self.program.dispatchers["fp8_block_gemm" if is_e4m3 else "qkv_a_gemm"]
            return int(product.standing(dict(n=n, k=k, dtype=self.given.dtype), self.program.card.gpu))

        parts = ["index_q", "q_b"]
        return [JOINT] if JOINT in self.weights and standing(JOINT) >= max(map(standing, parts)) else parts

    def run_fused(self) -> None:
        queries = (index_norm, products, index_pre, pick) if self.has_indexer else (norm, q_b, shared_pre)
        Chain(qkv_a, *queries, attend, post, o).run(self)

    def prepare_rows(self, **arguments: Any) -> None:
        self.plan = self.call(
            "layer_sparse_pre", x=self.q, key=self.qkv[:, -MLA.width :], w_uk=self.w_uk, **self.for_caching,
            kv_len=self.kv_len, q_len=self.schedule.q_len, topk=self.role.topk, **arguments,
        )  # fmt: skip
        self.selection = self.plan.picks[:-1]


@stage()
def index_norm(step: FusedDecode) -> None:
    made = step.make_input(
        step.query_products, "layer_index_norm", x=step.q_a,
        weight=step.weights["q_norm"], eps=step.shape.eps, hidden=step.given.hidden, index_kw=step.weights["index_kw"],
    )  # fmt: skip
    step.q_a, step.parts = made.out, made.parts


@stage()
def products(step: FusedDecode) -> None:
    made, width = [step.project(step.q_a, name) for name in step.query_products], step.weights["index_q"].shape[0]
    step.index_q = made[0][:, :width].unflatten(1, (width // INDEX.width, INDEX.width))
    step.q = step.as_heads(made[-1], step.shape.nope + MLA.rope)


@stage()
def index_pre(step: FusedDecode) -> None:
    cache = step.given.index_cache
    step.prepare_rows(
        index_q=step.index_q, parts=step.parts, index_norm=step.weights["index_norm"],
        index_cache=cache.merged(1, len(cache.shape)), index_interleaved=step.role.interleaved,
        hadamard=step.role.hadamard, ue8m0=step.shape.ue8m0,
    )  # fmt: skip


@stage()
def shared_pre(step: FusedDecode) -> None:
    step.prepare_rows(selection=step.given.selection)


@stage()
def pick(step: FusedDecode) -> None:
    """Where each row picks all its keys, it makes no difference what the logits hold."""
    plan, given, topk = step.plan, step.given, step.role.topk
    logits = step.program.temporary("fp32", (plan.rows, step.kv_len))
    if step.kv_len > topk:
        step.call(
            "paged_indexer_logits", q=plan.codes, k_cache=given.index_cache, weights=plan.weights,
            block_table=given.block_table, seq_lens=plan.lengths, max_seq_len=step.kv_len, out=logits,
        )  # fmt: skip
    picks = step.selection if step.moves else given.selection
    step.call(
        "topk_indices", logits=logits, ends=plan.ends, k=topk, block_table=given.block_table,
        page_size=given.page_size, seq_ids=plan.seq_ids, out=picks,
    )  # fmt: skip
    if given.selection.memory.tensor is not None and step.moves:  # the caller has asked for it
        move_lists(step, given.selection, plan.picks, plan.list_rows)
    step.selection = filled_part(step, picks)


@stage()
def attend(step: FusedDecode) -> None:
    step.attended = step.plan.attended
    step.call(
        "sparse_mla", q=step.plan.q.merged(0, 2), kv=step.given.kv_cache, indices=step.selection,
        softmax_scale=step.shape.softmax_scale, out=step.attended[:-1],
    )  # fmt: skip
