"""A dense layer's call, from hidden states to hidden states, and its absorbed form. Nothing here needs torch."""

from collections.abc import Callable, Mapping
from typing import Any

from ..formats import MLA, MLA_FP8
from ..ops.layer_q_norm import MOST_RANK
from ..symbols import Number, cdiv, most
from ..views import View
from .chain import Chain, Stage, stage
from .expanded import EXPANDED
from .mixed import MIXED
from .rows import LayerRows
from .schedule import schedule_for
from .step import Step, declare, norm, o, post, prepare, q_b, qkv_a, rope_in_place

CALL = declare(MLA_FP8)
PROJECTIONS = "qkv_a", "q_b", "o"
MOST_FUSED_VALUES = 1 << 20  # beyond that, the plain products are mostly the faster


class DenseStep(Step):
    """The absorbed form attends on an even layout, with q_len rows for each sequence."""

    query: tuple[View, View]  # in the latent space and RoPE's, each [batch, q_len, heads, width]

    def run(self, rows_for: Callable[[dict[str, int | str]], LayerRows]) -> None:
        key = self.key()
        rows = rows_for(key) if key else None
        switch = rows and rows.switch_row(self.kv_len)
        sizes = self.tokens, self.batch, self.kv_len, switch
        self.schedule = schedule_for(self.shape, self.options, *sizes)
        if self.schedule.is_mixed and not self.w_uk.rows_are_aligned:  # which a mixed call's own kernels need
            self.schedule = schedule_for(self.shape, self.options._replace(form="expanded"), *sizes)
        if self.schedule.is_mixed or self.schedule.passes:
            (MIXED if self.schedule.is_mixed else EXPANDED).run(self)
            return
        ABSORBED.run(self, self._kernels(rows) if rows and self.may_fuse else {})

    def _kernels(self, rows: LayerRows) -> Mapping[str, str]:
        """Its row's. With none, it takes those usual fusions that the package has for this card."""
        q_len = self.schedule.q_len
        if row := rows.decode_row(q_len, most(cdiv(self.tokens, q_len), self.batch), self.kv_len):
            return row.kernels
        usual = usual_fusions(self.q_rank, self.shape.heads * self.shape.value * most(self.tokens, self.batch * q_len))
        return {one.name: "" for one in usual if self.has_fallback(one.op)}

    def key(self) -> dict[str, int | str]:
        """That of its rows. The CPU has none, nor a batch-invariant call, nor a mix of e4m3 and 16-bit projections."""
        shape, given = self.shape, self.given
        kinds = {self.weights[name].dtype for name in PROJECTIONS}
        if not self.program.card or self.options.batch_invariant or len(kinds) > 1:
            return {}
        sizes = dict(n=MLA.width + self.q_rank, k=given._hidden, heads=shape.heads, nope=shape.nope)
        return dict(sizes, value=shape.value, weights=kinds.pop(), dtype=given.dtype, kv_dtype=given.kv_dtype)

    @property
    def projections(self) -> dict[str, Any]:
        """With their scales."""
        return {name: self.weights[name] for one in PROJECTIONS for name in (one, f"{one}_scale")}


@stage()
def rope(step: DenseStep) -> None:
    if step.moves:
        plan, interleaved = step.plan, step.shape.interleaved
        step.q = step.call("layer_rows", x=step.q, sources=plan.sources, turns=plan.turns, interleaved=interleaved).out
    else:
        rope_in_place.run(step)


@stage("mla_gen_pre")
def gen_pre(step: DenseStep) -> None:
    nope, even = step.shape.nope, (step.batch, step.schedule.q_len)
    latent = step.call("mla_gen_pre", q_nope=step.q[..., :nope], w_uk=step.w_uk).out
    step.query = latent.unflatten(0, even), step.q[..., nope:].unflatten(0, even)


@stage("mla_decode")
def decode(step: DenseStep) -> None:
    bounds = dict(seq_lens=step.plan.lengths, max_seq_len=step.kv_len)
    attention = step.call("mla_decode", q=step.query, **step.cache, **bounds, softmax_scale=step.shape.softmax_scale)
    step.attended = attention.out.merged(0, 2)


@stage("mla_gen_post")
def gen_post(step: DenseStep) -> None:
    step.heads = step.call("mla_gen_post", attn=step.attended, w_uv=step.w_uv).out


@stage()
def unpad(step: DenseStep) -> None:
    if step.moves:
        step.heads = step.call("layer_rows", x=step.heads, sources=step.plan.places).out


def _make_queries(step: DenseStep, op: str, **arguments: Any) -> None:
    sizes = dict(kv_len=step.kv_len, q_len=step.schedule.q_len)
    step.plan = step.call(op, key=step.qkv[:, -MLA.width :], w_uk=step.w_uk, **step.for_caching, **sizes, **arguments)
    step.query = step.plan.q[..., : MLA.latent], step.plan.q[..., MLA.latent :]


@stage("layer_gen_pre")
def pre(step: DenseStep) -> None:
    """After layer_q_norm, only q_b_proj can still be running."""
    _make_queries(step, "layer_gen_pre", x=step.q, is_settled=step.q_rank > 0)


@stage("layer_queries")
def queries(step: DenseStep) -> None:
    product = dict(weight=step.weights["q_b"], weight_scale=step.weights["q_b_scale"], ue8m0=step.shape.ue8m0)
    _make_queries(step, "layer_queries", x=step.q_a, **product)


@stage("layer_attend")
def attend(step: DenseStep) -> None:
    step.heads = step.call(
        "layer_attend", q=step.query[0], q_rope=step.query[1], **step.cache, w_uv=step.w_uv.mT, tokens=step.tokens,
        seq_lens=step.plan.lengths, cu_seqlens=step.given.cu_seqlens, max_seq_len=step.kv_len,
        softmax_scale=step.shape.softmax_scale,
    ).out  # fmt: skip


@stage("layer_whole")
def whole(step: DenseStep) -> None:
    step.call(
        "layer_whole", x=step.given.hidden, **step.projections, w_uk=step.w_uk, w_uv=step.w_uv.mT, **step.for_caching,
        kv_len=step.kv_len, q_len=step.schedule.q_len, softmax_scale=step.shape.softmax_scale, ue8m0=step.shape.ue8m0,
        out=step.given.out,
    )  # fmt: skip


ABSORBED = Chain(
    qkv_a, prepare, q_b, rope, gen_pre, decode, gen_post, unpad, o,
    fusions={
        norm: (prepare,),
        pre: (rope, gen_pre),
        queries: (prepare, q_b, rope, gen_pre, pre),
        post: (gen_post, unpad),
        attend: (decode, gen_post, unpad, post),
        whole: (qkv_a, prepare, q_b, rope, gen_pre, decode, gen_post, unpad, o, norm, pre, queries, post, attend),
    },
    brings={pre: norm},
)  # fmt: skip


def usual_fusions(q_rank: int, values: Number) -> tuple[Stage, ...]:
    """Those of a call that no row serves, whose heads have that many values in all."""
    if values > MOST_FUSED_VALUES:
        return ()
    return (pre, post) if q_rank <= MOST_RANK else (post,)
